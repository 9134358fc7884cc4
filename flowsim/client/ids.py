"""In place of Node's UUIDs, ids that follow from a job's place in its tree."""

from hashlib import blake2b
from uuid import NAMESPACE_OID, uuid5


class IdSource:
    def __init__(self) -> None:
        self.uses: dict[str, int] = {}
        self.as_uuids = False

    @staticmethod
    def stem(parent_key: str | None, queue_base: str, name: str) -> str:
        place = f"{parent_key}\n{queue_base}\n{name}".encode()
        return f"{name[:40].replace(':', '-')}-{blake2b(place, digest_size=4).hexdigest()}"

    def next(self, stem: str) -> str:
        use = self.uses[stem] = self.uses.get(stem, 0) + 1
        job_id = stem if use == 1 else f"{stem}-{use}"
        return str(uuid5(NAMESPACE_OID, job_id)) if self.as_uuids else job_id
