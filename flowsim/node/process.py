"""One Node process or thread that has joined the run, and its turns.

Python gives it a batch of events, such as replies and timers that are due. It runs until it has
nothing left to do, and reports its actions in order. During a turn it may also ask questions.
`js/turns.cjs` is the other side.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import psutil

from flowsim.hosts.world import World
from flowsim.node.program import Channel
from flowsim.timing.clock import Timer

Handlers = dict[str, Callable[..., Any]]


class ProcessHost(Protocol):
    """What a process needs of the host that it belongs to."""

    name: str
    world: World
    frozen: bool

    def adopt(self, parent: "NodeProcess", number: int, has_ended: Callable[[], bool]) -> None: ...
    def took_turn(self, process: "NodeProcess") -> None: ...
    def main_ended(self) -> None: ...


class NodeProcess:
    def __init__(
        self,
        host: ProcessHost,
        channel: Channel,
        parent: "NodeProcess | None" = None,
        number: int = 0,
    ) -> None:
        self.host = host
        self.parent = parent
        self.number = number  # among its parent's children
        self.children: dict[int, NodeProcess] = {}
        self.has_ended = False
        # The other parts of the host add the actions and questions that they deal with.
        self.handlers: Handlers = {
            "busy": self._stay_busy,
            "continue": lambda: self._clock.after(1, partial(self.post, "continue")),
            "spawned": self._adopt_child,
            "message": self._pass_message,
            "output": partial(self._tell_parent, "child-output"),
            "disconnect": lambda child: self._tell_child(child, "disconnect"),
            "kill": self._pass_signal,
            "exited": self._exited,
        }
        # Each is called when the process ends, with whether what it has written is lost.
        self.on_end: list[Callable[[bool], None]] = []
        self.before_exit: Callable[[], None] = lambda: None
        self.actions: deque[list[Any]] = deque()  # reported, and not yet carried out
        self._channel = channel
        self._clock = host.world.clock
        self._events: list[list[Any]] = []
        self._next_step: Timer | None = None
        self._is_paused = False  # in the middle of its actions
        self._is_acting = False
        self._previous_action: list[Any] = []

    def begin(self, **welcome: Any) -> None:
        """Answer its hello, which lets it run its main script."""
        self._channel.send({"now": self._clock.epoch + self._clock.now, **welcome})
        self._finish_turn()

    def post(self, *event: Any) -> None:
        """Give it an event in its next turn, which is at this instant unless it is held up."""
        self._events.append(list(event))
        self.wake()

    def post_data(self, socket: int, data: str) -> None:
        events = self._events
        if events and events[-1][0] == "data" and events[-1][1] == socket:
            events[-1][2].append(data)
        else:
            self.post("data", socket, [data])

    def wake(self) -> None:
        if self._next_step is None and not self._is_acting and not self.has_ended:
            self._next_step = self._clock.after(0, self._step)

    def neighbouring_actions(self) -> list[list[Any]]:
        """The actions just before and after the one that is being carried out."""
        return [self._previous_action, self.actions[0] if self.actions else []]

    def pause_until(self, time: int) -> None:
        """Hold its remaining actions until then. Timers that are set for then already go first."""
        self._is_paused = True
        self._next_step = self._clock.at(time, self._step)

    def put_timers_first(self) -> None:
        """A real event loop that has been held up runs its timers before it reads its sockets."""
        self._events.sort(key=lambda event: event[0] not in ("timer", "child-exit"))

    def kill(self) -> None:
        """It kills itself when its channel closes."""
        self._end(is_killed=True)

    def _step(self) -> None:
        self._next_step = None
        if self.parent is None and self.host.frozen:
            return
        if self._is_paused:
            self._is_paused = False
            self._act()
            self.put_timers_first()
        elif self._events:
            events, self._events = self._events, []
            self._channel.send([self._clock.epoch + self._clock.now, events])
            self._finish_turn()

    def _finish_turn(self) -> None:
        while (message := self._channel.receive()) and message[0] not in ("report", "exit"):
            self._channel.send(self.handlers[message[0]](*message[1:]))
        if message:
            self.actions.extend(message[1])
        if not message or message[0] == "exit":
            self._let_exit()
            self.actions.append(["exited"])
        self.host.took_turn(self)
        self._act()

    def _let_exit(self) -> None:
        """Wait until it has really gone, so that all its output is in."""
        for child in list(self.children.values()):
            child.kill()  # a process waits for its threads
        self.before_exit()
        self._channel.send(None)
        self._channel.receive()

    def _act(self) -> None:
        actions, handlers = self.actions, self.handlers
        self._is_acting, self._previous_action = True, []
        try:
            while actions and not self._is_paused:
                if action := actions.popleft():
                    handlers[action[0]](*action[1:])
                    self._previous_action = action
        finally:
            self._is_acting = False
            if actions and not self._is_paused:  # an error has stopped the run, which may go on
                self.pause_until(self._clock.now)
            elif self._events:
                self.wake()

    def _stay_busy(self, until: int) -> None:
        self.host.world.wires.idling.resume_all()  # it renews no locks meanwhile
        self.pause_until(until - self._clock.epoch)

    def _exited(self) -> None:
        self._end(is_killed=False)
        if self.parent is None:
            self.host.main_ended()
        else:
            del self.parent.children[self.number]
            self.parent.hear_of_exit(self.number)

    def _end(self, is_killed: bool) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self.actions.clear()
        self._events.clear()
        if self._next_step is not None:
            self._next_step.cancel()
        for child in self.children.values():
            child.kill()
        for clean_up in self.on_end:
            clean_up(is_killed)
        self._channel.close()

    # Child processes and threads

    def hear_of_exit(self, child: int) -> None:
        """The real exit may reach it as soon as it runs, so this goes before other events."""
        last_words = [e for e in self._events if e[0].startswith("child-") and e[1] == child]
        others = [e for e in self._events if not (e[0].startswith("child-") and e[1] == child)]
        self._events = [*last_words, ["child-exit", child], *others]
        self.wake()

    def _adopt_child(self, number: int, pid: int | None) -> None:
        self.host.adopt(self, number, partial(has_exited, pid))
        if number not in self.children and not self.has_ended:
            self.hear_of_exit(number)

    def _tell_parent(self, event: str, *details: Any) -> None:
        if self.parent is not None:
            self.parent.post(event, self.number, *details)

    def _tell_child(self, number: int, *event: Any) -> None:
        if number in self.children:
            self.children[number].post(*event)

    def _pass_message(self, child: int | None, message: str) -> None:
        if child is None:
            self._tell_parent("child-message", message)
        else:
            self._tell_child(child, "message", message)

    def _pass_signal(self, child: int | None, signal: str) -> None:
        if child is None:
            self.post("signal", signal)
        else:
            self._tell_child(child, "signal", signal)


def has_exited(pid: int | None) -> bool:
    """A thread has no pid, and always gets as far as its hello."""
    with suppress(psutil.NoSuchProcess):
        return pid is not None and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
