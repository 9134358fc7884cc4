"""Makes simulated workers really renew their locks and check for stalls, from some moment on.

They normally work out what that housekeeping would do, which is right only while Redis takes
every write and keeps every key.
"""

from flowsim.hosts.model.crew import Crew
from flowsim.hosts.model.locks import FOR_EVER
from flowsim.hosts.model.stalls import StallWatch
from flowsim.hosts.model.worker import SimulatedWorker
from flowsim.hosts.world import Service, World
from flowsim.record.rollback import last_starts
from flowsim.record.traces import QueueTrace


class HousekeepingSwitch(Service):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._switched_at = -1
        # What tracked each queue's stalled checks before the switch, and so knows their times.
        self._watches: dict[QueueTrace, StallWatch] = {}

    def make_real(self) -> None:
        world, crew = self.world, self.world.service(Crew)
        if crew.has_real_housekeeping:
            return
        workers = [h for h in world.hosts.values() if isinstance(h, SimulatedWorker) and h.alive]
        for worker in workers:
            worker.stop_housekeeping()
        self._watches, self._switched_at = crew.make_housekeeping_real(), world.clock.now
        self.write_out(world.clock.now, world.notes.position)
        for worker in workers:
            worker.restart_housekeeping()

    def write_out(self, time: int, position: int) -> None:
        """Writes what skipped renewals and checks would have left in Redis, as it was at a time.

        `position` is that time's place in the timeline.
        """
        if time > self._switched_at:
            return
        world, now = self.world, self.world.clock.now
        command = world.connection.engine.command
        lives: dict[str | None, list[SimulatedWorker]] = {}
        for host in world.all_lives:
            if isinstance(host, SimulatedWorker) and host.started:
                lives.setdefault(host.name, []).append(host)
        for queue, watch in self._watches.items():
            checked_at, quiet_until = watch.last_check_by(time)
            if quiet_until > now:
                command("SET", queue.base + "stalled-check", "1", "PX", quiet_until - now)
            ids = command("LRANGE", queue.base + "active", 0, -1)
            active = [queue.jobs[job_id] for job_id in ids if job_id in queue.jobs]
            for job, (taken_at, name) in last_starts(world.recorder, active, position).items():
                started = [w for w in lives.get(name, ()) if (w.started_at or 0) <= taken_at]
                renewed_at, left = taken_at, command("PTTL", job.key + ":lock")
                if started and left > 0:
                    locks = started[-1].locks
                    renewed_at = now + left - locks.duration
                    if left > FOR_EVER // 2:
                        renewed_at = locks.last_renewal(taken_at, time)
                        command("PEXPIRE", job.key + ":lock", renewed_at + locks.duration - now)
                if renewed_at < checked_at:
                    command("SADD", queue.base + "stalled", job.id)
