"""Turns a scenario's job trees into a flat list and back, since JSON and pickle recurse."""

from typing import Any

Json = dict[str, Any]


def _map_trees(scenario: Json, convert: Any) -> Json:
    behaviors = [
        {**each, "addChildren": convert(each["addChildren"])} if "addChildren" in each else each
        for each in scenario["behaviors"]
    ]
    return {**scenario, "flows": convert(scenario["flows"]), "behaviors": behaviors}


def flatten(scenario: Json) -> Json:
    """The scenario with each job listed once under `nodes`, and replaced elsewhere by its index."""
    nodes: list[Json] = []
    indexes: dict[int, int] = {}

    def to_indexes(some: list[Json]) -> list[int]:
        for node in some:
            if indexes.setdefault(id(node), len(nodes)) == len(nodes):
                nodes.append(node)
        return [indexes[id(node)] for node in some]

    flat = _map_trees(scenario, to_indexes)
    # `to_indexes` appends each node's children to `nodes`, so this loop reaches every job.
    return flat | {
        "nodes": [{**node, "children": to_indexes(node.get("children", []))} for node in nodes]
    }


def unflatten(flat: Json) -> Json:
    nodes = [dict(node) for node in flat["nodes"]]

    def to_nodes(indexes: list[int]) -> list[Json]:
        return [nodes[index] for index in indexes]

    for node in nodes:
        node["children"] = to_nodes(node["children"])
    return {key: value for key, value in _map_trees(flat, to_nodes).items() if key != "nodes"}
