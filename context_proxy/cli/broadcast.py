"""Keeps every worker process up to date with one value of the supervisor's.

Each worker has a pipe, and a thread at either end of it. The worker says which value it has in force, and is answered
when there is a newer one. So a worker that is slow or stopped holds up no other, and one that starts late gets only the
latest. The value holds keys, which is why it goes through no file.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")

_CONFIRM_SECONDS = 10
_SPAWN_SECONDS = 60
_LOOK_SECONDS = 5  # for a worker that has died

logger = logging.getLogger("context_proxy")


class Subscription(Generic[T]):
    """A worker's end."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._number = -1  # of the value in force

    def latest(self) -> T:
        """Call this once, before `follow`."""
        self._number, value = self._next()
        return value

    def follow(self, apply: Callable[[T], None]) -> None:
        """Call `apply` in a thread with each newer value."""
        threading.Thread(target=self._follow, args=(apply,), name="reload", daemon=True).start()

    def _follow(self, apply: Callable[[T], None]) -> None:
        while True:
            try:
                number, value = self._next()
            except (EOFError, OSError):
                return  # the supervisor has ended
            try:
                apply(value)
                self._number = number
            except Exception:
                logger.exception("A worker could not take the new settings.")

    def _next(self) -> tuple[int, T]:
        self._pipe.send(self._number)
        return cast(tuple[int, T], self._pipe.recv())


class Broadcast(Generic[T]):
    """The supervisor's end."""

    def __init__(self, value: T) -> None:
        self._changed = threading.Condition()
        self._number, self._value = 0, value
        self._in_force: dict[Connection, int] = {}  # for each worker that has been sent a value

    def subscription(self) -> Any:
        """Put this among a worker's arguments. It arrives as a `Subscription`, a new one in each worker."""
        return _Invitation(self._connect)

    def publish(self, value: T) -> None:
        """Returns once every worker has it in force, or has had long enough."""
        with self._changed:
            self._number, self._value = self._number + 1, value
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: not self._behind(), _CONFIRM_SECONDS):
                logger.warning(
                    "%d of the workers did not confirm the reload in %d seconds.", self._behind(), _CONFIRM_SECONDS
                )

    def _behind(self) -> int:
        return sum(number != self._number for number in self._in_force.values())

    def _connect(self) -> Connection:
        ours, theirs = Pipe()
        threading.Thread(target=self._answer, args=(ours, theirs), daemon=True).start()
        return theirs

    def _answer(self, pipe: Connection, workers_end: Connection) -> None:
        # This process's copy of the worker's end is needed until the worker is spawned. After that, it would keep the
        # pipe open when the worker dies.
        pipe.poll(_SPAWN_SECONDS)
        workers_end.close()
        sent = -1
        with suppress(EOFError, OSError):
            while True:
                in_force = pipe.recv()
                with self._changed:
                    self._in_force[pipe] = in_force
                    self._changed.notify_all()
                    while sent == self._number:
                        self._changed.wait(_LOOK_SECONDS)
                        if pipe.poll():  # a worker says nothing while it waits, so this is the end of the pipe
                            raise EOFError
                    sent, value = self._number, self._value
                pipe.send((sent, value))
        with self._changed:
            self._in_force.pop(pipe, None)
            self._changed.notify_all()
        pipe.close()


class _Invitation:
    """uvicorn gives every worker the same arguments, but pickles them anew for each. That is when its pipe is made."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect

    def __reduce__(self) -> tuple[Any, ...]:
        return Subscription, (self._connect(),)
