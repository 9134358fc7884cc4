"""Repeatable ids for the jobs of flows, made from each job's place in its tree. Node uses UUIDs."""

from hashlib import blake2b
from uuid import NAMESPACE_OID, uuid5

from flowsim.client.javascript import well_formed


class IdSource:
    def __init__(self) -> None:
        self._uses: dict[str, int] = {}
        self.as_uuids = False

    @staticmethod
    def base_id(parent_key: str | None, queue_base: str, name: str) -> str:
        """The id of the first job with this name, queue and parent."""
        place = f"{parent_key}\n{queue_base}\n{name}".encode(errors="surrogatepass")
        readable = well_formed(name[:40]).replace(":", "-")
        return f"{readable}-{blake2b(place, digest_size=4).hexdigest()}"

    def next(self, base_id: str) -> str:
        """The base id, with a number added from its second use on."""
        use = self._uses[base_id] = self._uses.get(base_id, 0) + 1
        job_id = base_id if use == 1 else f"{base_id}-{use}"
        return str(uuid5(NAMESPACE_OID, job_id)) if self.as_uuids else job_id

    def has_generated(self, job_id: str) -> bool:
        return job_id in self._uses or job_id.rpartition("-")[0] in self._uses
