"""Points redis-py at the simulated Redis, once users' code has imported it."""

from contextlib import AbstractContextManager

from flowsim.hosts.world import Service
from flowsim.patching.importing import once_imported


class RedisClients(Service):
    def patches(self) -> AbstractContextManager[object]:
        return once_imported({"redis": self._patch})

    def _patch(self) -> AbstractContextManager[object]:
        from flowsim.hosts.python.links import Links, redis_patches

        return redis_patches().applied(self.world.service(Links))
