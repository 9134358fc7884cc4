"""The subprocesses that users' code has started."""

import subprocess
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from flowsim.patching.allowed import SUBPROCESS
from flowsim.patching.connections import RealThing
from flowsim.patching.owners import current_owner
from flowsim.support.patches import real_time, unpatched

_SECONDS_BETWEEN_SAMPLES = 0.25


class Child(RealThing):
    def __init__(self, process: subprocess.Popen[Any]) -> None:
        super().__init__(SUBPROCESS)
        self.process = process
        self.owner = current_owner()
        self.context = copy_context()
        self.transport: Any = None  # if asyncio started it
        self._cpu_seconds = 0.0
        self._sampled_at = real_time()

    def look(self) -> int | None:
        """Returns its exit code, if it has ended. Use of the CPU counts as a sign of life."""
        with unpatched():
            code = self.process.poll()
            if code is None and real_time() > self._sampled_at + _SECONDS_BETWEEN_SAMPLES:
                self._sample_cpu()
        return code

    def kill(self) -> None:
        import psutil

        with unpatched():
            for process in self._family():
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()

    def _sample_cpu(self) -> None:
        import psutil

        self._sampled_at = real_time()
        with suppress(psutil.Error):
            used = sum(sum(process.cpu_times()[:4]) for process in self._family())
            if used != self._cpu_seconds:
                self._cpu_seconds, self.received_at = used, self._sampled_at

    def _family(self) -> list[Any]:
        import psutil

        with suppress(psutil.Error):
            if self.process.poll() is None:
                process = psutil.Process(self.process.pid)
                return [process, *process.children(recursive=True)]
        return []
