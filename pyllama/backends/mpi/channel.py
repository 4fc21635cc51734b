"""Rank 0's side of the talk: it gives commands, which each rank carries out in order and answers.

A command's number names both its answer and whatever it makes there.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from pyllama import errors
from pyllama.backends.mpi.link import Link, Team
from pyllama.backends.mpi.wire import WireMessage
from pyllama.errors import HandleError, LlamaError
from pyllama.ggml.types import Array


class Answer:
    def __init__(self, link: Link, number: int) -> None:
        self._link, self.number = link, number
        self.message: WireMessage | None = None

    def get(self) -> WireMessage:
        """Waits for it. Raises what the command raised."""
        self._link.wait(lambda: self.message)
        assert self.message
        if failure := self.message.fields.get("failure"):
            name, text = failure
            kind = getattr(errors, name, None)
            raise (kind if isinstance(kind, type) and issubclass(kind, LlamaError) else LlamaError)(text)
        return self.message


class Channel:
    def __init__(self, team: Team) -> None:
        self.link = Link(team, self._deliver)
        self._lock = threading.RLock()  # gives all commands one order, so that no two ranks wait for each other
        self._numbers = count(1)
        self._expected: weakref.WeakValueDictionary[int, Answer] = weakref.WeakValueDictionary()
        self._dropped: dict[int, deque[int]] = {rank: deque() for rank in range(1, len(team.names))}
        self._is_open, self._pid = True, os.getpid()

    def exclusive(self) -> AbstractContextManager[object]:
        """For `with`: no other thread's commands come between."""
        if os.getpid() != self._pid:  # it has no link, and would wait for ever
            raise HandleError("a forked process cannot use a model that is split among ranks")
        return self._lock

    def new_number(self) -> int:
        return next(self._numbers)

    def tell(self, rank: int, command: str, arrays: Sequence[Array] = (), **fields: Any) -> Answer:
        """Returns at once."""
        with self.exclusive():
            if not self._is_open:
                raise HandleError(f"the MPI job has ended, and {self.link.names[rank]} with it")
            answer, dropped = Answer(self.link, self.new_number()), self._dropped[rank]
            self._expected[answer.number] = answer
            if dropped:
                fields["dropped"] = [dropped.popleft() for _ in range(len(dropped))]
            self.link.send(rank, WireMessage({"do": command, "number": answer.number, **fields}, arrays))
        return answer

    def ask(self, rank: int, command: str, arrays: Sequence[Array] = (), **fields: Any) -> WireMessage:
        return self.tell(rank, command, arrays, **fields).get()

    def keep_for(self, owner: object, rank: int, number: int) -> None:
        """Once `owner` is gone, the next command tells the rank to free what has that number."""
        weakref.finalize(owner, self._dropped[rank].append, number).atexit = False

    def close(self) -> None:
        with self.exclusive():
            for rank in self._dropped:
                self.tell(rank, "end")
            self._is_open = False
        self.link.close()

    def _deliver(self, message: WireMessage) -> None:
        if answer := self._expected.get(message.fields["answers"]):  # unless it was given up, as by Ctrl-C
            answer.message = message
