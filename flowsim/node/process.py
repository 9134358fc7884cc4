"""One Node process or thread that has joined the run, and its turns.

Python gives it a batch of events, such as replies and timers that are due. It runs until it has
nothing left to do, and reports its actions in order. During a turn it may also ask questions.
`js/turns.cjs` is the other side.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import psutil

from flowsim.hosts.world import World
from flowsim.node.channel import Messenger
from flowsim.node.messages import turns
from flowsim.node.messages.kinds import Event, Message, decode, encode
from flowsim.node.messages.network import Data
from flowsim.timing.clock import Timer

_Message = TypeVar("_Message", bound=Message)
_FROM_A_CHILD = (turns.ChildPosted, turns.ChildPrinted)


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
        channel: Messenger,
        parent: "NodeProcess | None" = None,
        number: int = 0,
    ) -> None:
        self.host = host
        self.parent = parent
        self.number = number  # among its parent's children
        self.children: dict[int, NodeProcess] = {}
        self.has_ended = False
        # Each is called when the process ends, with whether it was killed.
        self.on_end: list[Callable[[bool], None]] = []
        self.before_exit: Callable[[], None] = lambda: None
        self.actions: deque[Message] = deque()  # reported, and not yet carried out
        self.real_work: turns.RealWorkStatus | None = None  # as of its last report
        self.channel = channel
        self._clock = host.world.clock
        self._handlers: dict[type[Message], Callable[[Any], object]] = {}
        self._events: list[Event] = []
        self._next_step: Timer | None = None
        self._is_paused = False  # in the middle of its actions
        self._is_acting = False
        self._previous_action: Message | None = None
        self.on(turns.Spinning, lambda _: self._clock.after(1, partial(self.post, turns.Resume())))
        self.on(turns.Spawned, self._adopt_child)
        self.on(turns.Post, self._pass_message)
        self.on(turns.Print, self._pass_output)
        self.on(turns.Disconnect, lambda m: self._tell_child(m.child, turns.ParentDisconnected()))
        self.on(turns.Kill, self._pass_signal)
        self.on(turns.Exited, self._exited)

    def on(self, kind: type[_Message], handler: Callable[[_Message], object]) -> None:
        """Say what to do with one kind of action, or how to answer one kind of question."""
        self._handlers[kind] = handler

    def begin(self, welcome: turns.Welcome) -> None:
        """Answer its hello, which lets it run its main script."""
        self.channel.send(welcome)
        self._finish_turn()

    def post(self, event: Event) -> None:
        """Give it an event in its next turn, which is at this instant unless it is held up."""
        self._events.append(event)
        self.wake()

    def post_data(self, socket: int, data: str) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(last, Data) and last.socket == socket:
            last.parts.append(data)
        else:
            self.post(Data(socket, [data]))

    def wake(self) -> None:
        if self._next_step is None and not self._is_acting and not self.has_ended:
            self._next_step = self._clock.after(0, self._step)

    @property
    def is_held_up(self) -> bool:
        """Whether it can take no turn until virtual time has passed."""
        return self._is_paused or (self.parent is None and self.host.frozen)

    def take_turn_now(self, event: Event) -> None:
        """Give it a turn at once, between two steps of the clock."""
        self._events.append(event)
        self._give_turn()

    def neighbouring_actions(self) -> list[Message | None]:
        """The actions just before and after the one that is being carried out."""
        return [self._previous_action, self.actions[0] if self.actions else None]

    def pause_until(self, time: int) -> None:
        """Hold its remaining actions until then. Timers that are set for then already go first."""
        self._is_paused = True
        if self._next_step is not None:  # an event that came during the turn must wait too
            self._next_step.cancel()
        self._next_step = self._clock.at(time, self._step)

    def put_timers_first(self) -> None:
        """Order its events as Node does after a hold-up: timers come before sockets."""
        self._events.sort(key=lambda event: not isinstance(event, turns.Fire | turns.ChildExited))

    def kill(self) -> None:
        """Close its channel, on which it kills itself."""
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
            self._give_turn()

    def _give_turn(self) -> None:
        events, self._events = self._events, []
        self.channel.send(turns.Turn(now=self._clock.now, events=list(map(encode, events))))
        self._finish_turn()

    def _finish_turn(self) -> None:
        message = self.channel.receive()
        while message is not None and not isinstance(message, turns.TurnReport | turns.LastReport):
            self.channel.send(self._handlers[type(message)](message))
            message = self.channel.receive()
        if message is not None:
            self.actions.extend(map(decode, filter(None, message.actions)))
        if isinstance(message, turns.TurnReport):
            self.real_work = message.real
        else:
            self._let_exit()
            self.actions.append(turns.Exited())
        self.host.took_turn(self)
        self._act()

    def _let_exit(self) -> None:
        """Wait until it has really gone, so that all its output is in."""
        for child in list(self.children.values()):
            child.kill()  # a process waits for its threads
        self.before_exit()
        self.channel.send(None)
        self.channel.receive()

    def _act(self) -> None:
        actions, handlers = self.actions, self._handlers
        self._is_acting, self._previous_action = True, None
        try:
            while actions and not self._is_paused:
                action = actions.popleft()
                handlers[type(action)](action)
                self._previous_action = action
        finally:
            self._is_acting = False
            if actions and not self._is_paused:  # an error has stopped the run, which may go on
                self.pause_until(self._clock.now)
            elif self._events:
                self.wake()

    def _exited(self, _action: turns.Exited) -> None:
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
        self.channel.close()

    # Child processes and threads

    def hear_of_exit(self, child: int) -> None:
        """Tell it that a child has exited, after that child's last output and before all else.

        The operating system may report the real exit as soon as the process runs again.
        """
        last_words: list[Event] = []
        others: list[Event] = []
        for event in self._events:
            is_the_childs = isinstance(event, _FROM_A_CHILD) and event.child == child
            (last_words if is_the_childs else others).append(event)
        self._events = [*last_words, turns.ChildExited(child), *others]
        self.wake()

    def _adopt_child(self, spawned: turns.Spawned) -> None:
        self.host.adopt(self, spawned.child, partial(has_exited, spawned.pid))
        if spawned.child not in self.children and not self.has_ended:
            self.hear_of_exit(spawned.child)

    def _tell_child(self, number: int, event: Event) -> None:
        if number in self.children:
            self.children[number].post(event)

    def _pass_message(self, post: turns.Post) -> None:
        if post.child is not None:
            self._tell_child(post.child, turns.ParentPosted(post.data))
        elif self.parent is not None:
            self.parent.post(turns.ChildPosted(self.number, post.data))

    def _pass_output(self, output: turns.Print) -> None:
        if self.parent is not None:
            self.parent.post(turns.ChildPrinted(self.number, output.stream, output.data))

    def _pass_signal(self, kill: turns.Kill) -> None:
        if kill.child is None:
            self.post(turns.Signal(kill.signal))
        else:
            self._tell_child(kill.child, turns.Signal(kill.signal))


def has_exited(pid: int | None) -> bool:
    """Whether a child has exited. A thread has no pid, and always gets as far as its hello."""
    with suppress(psutil.NoSuchProcess):
        return pid is not None and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
