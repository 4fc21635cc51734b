"""Bounds on the time and memory that a template may take, and the size of what its operations would make."""

import marshal
import re
import time
from collections.abc import Mapping, MappingView, Sequence
from itertools import permutations
from typing import Any

from pyllama.errors import TemplateError

MAX_SECONDS = 5.0  # of the thread's processor time, and more for a long chat
BASE_ALLOWANCE = 1 << 26  # characters made, in all
MAX_INTEGER_BITS = 1 << 14
STEP = 16  # what a step, or an item of a list, counts as
_CLOCK_INTERVAL = 1 << 10
_COPIES = 8  # of the input, for each message: a template that gathers its text copies it at each addition
_MAX_HELD = 1 << 23  # characters in the containers whose sizes are remembered
_TEXTS, _CONTAINERS = (str, bytes), (list, tuple, set, dict, MappingView)  # a union would be built at each test

# Filters and methods whose result grows with a number that they are given: once, or for each character.
_PADDING = {"batch", "center", "ljust", "rjust", "round", "slice", "to_bytes", "zfill"}
_SPREADING = {"expandtabs", "indent", "tojson", "translate", "urlize", "wordwrap"}
_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #*.\d]*)|\{([^{}]*\{?)")


class TemplateLimitError(TemplateError):
    """A template that took too much time or memory."""


class TemplateBudget:
    """The limits of one rendering. A template may copy all its input for each message, as some do in a loop."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}  # each container is held, so that its id stays its own
        self._held = 0
        self._left = self._next_check = BASE_ALLOWANCE
        self._uncounted: Mapping[str, Any] | None = variables  # few renderings need the allowance for their input
        try:
            marshal.dumps({**variables}, 2)  # the quickest way to see that they are plain data, which has an end
        except ValueError:
            self._count_input()
        count = len(variables["messages"])  # some templates search them all for each one
        self._seconds = MAX_SECONDS * (1 + count // 200 + min(count // 1000, 20) ** 2)
        self._deadline, self._earliest = time.thread_time() + self._seconds, time.monotonic() + self._seconds

    def size(self, value: object) -> int:
        """About as many characters as it would print."""
        if isinstance(value, _TEXTS):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if isinstance(value, range):
            return len(value) * STEP
        if not isinstance(value, _CONTAINERS):
            return 0
        if known := self._sizes.get(id(value)):
            return known[1]
        items: Any = [*value, *value.values()] if isinstance(value, dict) else value
        size = sum(map(self.size, items)) + len(items) * STEP
        self._held += sum(len(item) for item in items if isinstance(item, _TEXTS)) + len(items) * STEP
        if self._held > _MAX_HELD:  # or every state of a growing text or list would stay in memory
            self._sizes, self._held = {}, 0
        self._sizes[id(value)] = value, size
        return size

    def _count_input(self) -> None:
        if variables := self._uncounted:
            more, self._uncounted = self.size(variables) * (_COPIES * len(variables["messages"]) + 16), None
            self._left, self._next_check = self._left + more, self._next_check + more

    def afford(self, size: int) -> None:
        if size > self._left:
            self._count_input()
        if size > self._left:
            raise TemplateLimitError("the chat template loops too long, or makes too much text")

    def spend(self, size: int = 0) -> None:
        self._left -= size + STEP
        if self._left < self._next_check:
            self.afford(0)
            self._next_check = max(self._left - _CLOCK_INTERVAL, 0)
            if time.monotonic() > self._earliest:  # the thread's own clock can be a slow system call
                self._check_time()

    def _check_time(self) -> None:
        if (left := self._deadline - time.thread_time()) < 0:
            raise TemplateLimitError(f"the chat template ran for more than {self._seconds:g} seconds")
        self._earliest = time.monotonic() + left

    def afford_operator(self, operator: str, left: Any, right: Any) -> None:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise TemplateLimitError("the chat template makes too large a number")
        elif operator == "*":
            self.afford(self.size(left) * _count(right) + self.size(right) * _count(left))
        elif operator == "%":
            self.afford_call("format", left, right if isinstance(right, tuple) else [right])

    def afford_call(self, name: str, subject: Any, operands: Sequence[Any]) -> None:
        """Refuse a filter or method before it runs, if its result could be many times larger than its input."""
        if name in _PADDING:
            self.afford(sum(map(_count, operands)) * max(map(self.size, ["x", *operands])))
        elif name in _SPREADING:
            text = subject if isinstance(subject, str) and name in ("indent", "expandtabs") else None
            places = self.size(subject) if text is None else len(text.splitlines()) + text.count("\t") + 1
            self.afford(places * sum(_count(operand) + self.size(operand) for operand in operands))
        elif name == "join":
            items, glue = (subject, operands) if isinstance(subject, list) else (operands[0], [subject])
            self.afford(self.size(items) + len(items) * sum(map(self.size, glue)))
        elif name == "replace":
            whole, *texts = (v.decode("latin-1") if isinstance(v, bytes) else str(v) for v in (subject, *operands))
            self.afford(sum(whole.count(old) * len(new) for old, new in permutations(texts[:3], 2)))
        elif name in ("format", "format_map"):
            self._afford_format(str(subject), operands)

    def _afford_format(self, form: str, operands: Sequence[Any]) -> None:
        largest = max(map(self.size, [0, *operands]))
        total = 0
        for field in _FIELD.finditer(form):
            spec = field[1] or field[2] or ""
            total += largest + _width(spec)
            if "*" in spec or spec.endswith("{"):  # a width that an operand gives
                total += _width(operands)
            self.afford(total)


def _count(value: object) -> int:
    return abs(value) if isinstance(value, int) else 0


def _width(value: object) -> int:
    return sum(int(digits[:20]) for digits in re.findall(r"[1-9]\d*", str(value)))
