"""Flows as `player.cjs` reads them."""

from collections.abc import Sequence

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX, Connection
from flowsim.client.javascript import stringify, well_formed


def flow_rows(connection: Connection, flows: Sequence[Json]) -> list[list[object]]:
    """A row for each job, level by level, with the id that flowsim's own client would give it."""
    ids, rows = connection.ids, list[list[object]]()
    pending: list[tuple[Json, int | None, str | None]] = []
    for root in flows:
        parent = root.get("opts", {}).get("parent")
        pending.append((root, None, parent and well_formed(f"{parent['queue']}:{parent['id']}")))
    for node, parent_row, parent_key in pending:  # grows as it goes
        base = connection.link(node["queueName"], node.get("prefix", DEFAULT_PREFIX)).base
        given = node.get("opts", {}).get("jobId")
        job_id = well_formed(given or ids.next(ids.base_id(parent_key, base, node["name"])))
        pending += [(child, len(rows), base + job_id) for child in node.get("children", ())]
        own = {key: node[key] for key in ("name", "queueName", "prefix", "opts") if key in node}
        data = stringify(node["data"]) if "data" in node else None
        rows.append([parent_row, job_id, stringify(own), data])
    return rows
