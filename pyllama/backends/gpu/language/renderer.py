"""Prints a routine. A language is a table of templates and a few methods; what is used once is written in place."""

import math
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pyllama.backends.gpu.language.routine import BOOL, F32, U32, Node, Routine, Scalar, Storage, Type

_LEAVES = ("literal", "scalar", "thread", "group")
_PINNED = ("load", "shuffle_xor", "multiply")  # prefixes of ops that must stay where they were written
_OPERATORS = ("+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!=")
_MAX_IN_PLACE = 72  # characters


class _Code(NamedTuple):
    code: str
    variables: frozenset[Node] = frozenset()  # that it reads
    is_compound: bool = False


def _count_uses(block: Sequence[Node], uses: Counter[Node]) -> None:
    """Backwards, so that what only unused values use is unused too."""
    for node in reversed(block):
        _count_uses(node.body or (), uses)
        if node.type is None or uses[node]:
            uses.update(argument for argument in node.arguments if isinstance(argument, Node))


class Renderer(ABC):
    """A template is looked up by "op.type" of the first argument, and then by "op".

    It gets the node's arguments by position, and its type as `type`. `helpers` has the function that a template calls,
    under the same key; those that are used are printed first.
    """

    types: dict[Type, str]
    helpers: dict[str, str] = {}
    templates: dict[str, str] = {
        **{sign: f"{{0}} {sign} {{1}}" for sign in _OPERATORS},
        "&.bool": "{0} && {1}",
        "|.bool": "{0} || {1}",
        "negate": "-{0}",
        "not": "!{0}",
        "invert": "~{0}",
        "part": "{0}.{1}",
        "min": "min({0}, {1})",
        "max": "max({0}, {1})",
        "abs": "abs({0})",
        "fma": "fma({0}, {1}, {2})",
        "exp": "exp({0})",
        "exp2": "exp2({0})",
        "sqrt": "sqrt({0})",
        "thread": "thread_id",
        "group": "group_id",
        "set": "{0} = {1};",
        "if": "if ({0}) {{",
        "else": "else {{",
        "stop_if": "if ({0}) {{ break; }}",
    }

    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        self._uses: Counter[Node] = Counter()
        self._names: dict[Node, str] = {}
        self._waiting: dict[Node, _Code] = {}  # not printed yet, and still to be used
        self._numbers: Counter[str] = Counter()
        self._used_helpers: dict[str, None] = {}
        self._lines: list[str] = []
        self._indent, self._origin = "    ", ""

    def source(self) -> str:
        _count_uses(self.routine.body, self._uses)
        self._block(self.routine.body)
        return "\n".join([*self.preamble(), *self._used_helpers, *self.opening(), *self._lines, "}", ""])

    @abstractmethod
    def preamble(self) -> Iterator[str]:
        """The lines before the helpers."""

    @abstractmethod
    def opening(self) -> Iterator[str]:
        """The kernel's declarations, up to its first statement. They define `thread_id` and `group_id`."""

    @abstractmethod
    def declaration(self, name: str, type: Type, value: str, *, is_variable: bool) -> str: ...

    @abstractmethod
    def loop(self, index: str, start: str, stop: str, step: str, unroll: int) -> str:
        """Up to the opening brace."""

    @abstractmethod
    def load(self, storage: Storage, offset: str | None, index: str, size: int) -> str:
        """Element `index` of `size` bytes, from `offset` bytes into the storage: a U32, a pair or a quad."""

    @abstractmethod
    def store(self, storage: Storage, offset: str | None, index: str, size: int, value: str) -> str: ...

    def scalar(self, scalar: Scalar) -> str:
        return scalar.name

    def literal(self, number: float, type: Type) -> str:
        if type == BOOL:
            return "true" if number else "false"
        if type != F32:
            text = f"{number}" if type != U32 else f"{number}u" if number < 256 else f"{number:#x}u"
        elif math.isfinite(number):
            text = f"{struct.unpack('f', struct.pack('f', number))[0]:.9g}"
            text += "f" if "." in text or "e" in text else ".0f"
        else:
            raise TypeError(f"WGSL has no literal for {number}")
        return f"({text})" if text[0] == "-" else text

    def use_helper(self, key: str) -> None:
        if key in self.helpers:
            self._used_helpers[self.helpers[key]] = None

    def _line(self, text: str, origin: str = "") -> None:
        if origin and origin != self._origin:
            self._origin, text = origin, f"{text}  // {origin}"
        self._lines += [self._indent + line for line in text.split("\n")]

    def _new_name(self, node: Node, stem: str = "v") -> str:
        self._names[node] = name = f"{stem}{'_' * (stem != 'v')}{self._numbers[stem]}"
        self._numbers[stem] += 1
        return name

    def _declare(self, node: Node, text: _Code) -> None:
        assert node.type
        self._line(self.declaration(self._new_name(node), node.type, text.code, is_variable=False), node.origin)

    def _take(self, node: Node) -> _Code:
        if node.op in _LEAVES:
            return self._text(node)
        self._uses[node] -= 1
        if node in self._names:
            return _Code(self._names[node])
        return self._waiting[node] if self._uses[node] else self._waiting.pop(node)

    def _settle(self, variable: Node | None) -> None:
        """Print what waits: all of it, or what reads a variable that is about to change."""
        for node, text in list(self._waiting.items()):
            if variable is None or variable in text.variables:
                self._declare(node, self._waiting.pop(node))

    def _text(self, node: Node) -> _Code:
        """The node's own code, which uses up its arguments."""
        if node.op == "literal":
            assert node.type
            return _Code(self.literal(node.arguments[0], node.type))
        taken = [self._take(one) if isinstance(one, Node) else one for one in node.arguments]
        variables = frozenset[Node]().union(*(one.variables for one in taken if isinstance(one, _Code)))
        first = node.arguments[0] if node.arguments else None
        key = f"{node.op}.{first.type.value}" if isinstance(first, Node) and first.type else node.op
        template = self.templates.get(key) or self.templates.get(key := node.op, "")
        self.use_helper(key)
        is_call = template.endswith(")") and template.count("(") == 1 and template[0] != "("
        is_bare = is_call or node.op in ("set", "if", "stop_if", "var")
        arguments: list[Any] = [
            one if not isinstance(one, _Code) else f"({one.code})" if one.is_compound and not is_bare else one.code
            for one in taken
        ]
        if node.op == "get":
            return _Code(arguments[0], frozenset(node.arguments))
        if node.op == "var":
            return _Code(arguments[1])
        if not template:
            return _Code(getattr(self, node.op)(*arguments), variables)
        code = template.format(*arguments, type=self.types[node.type] if node.type else "")
        return _Code(code, variables, not (is_call or node.op in ("part", *_LEAVES)))

    def _block(self, block: Sequence[Node]) -> None:
        for node in block:
            if node.type and (not self._uses[node] or node.op in _LEAVES):
                continue
            if node.op == "loop":
                self._new_name(node.arguments[0], node.arguments[0].arguments[0])
                self._settle(None)  # since the bounds are read at every turn
            text = self._text(node)
            if node.body is not None:
                self._nested(node, node.body, text)
            elif node.op == "var" and node.type:
                name = self._new_name(node, node.arguments[0])
                self._line(self.declaration(name, node.type, text.code, is_variable=True), node.origin)
            elif node.type is None:
                if node.op in ("set", "barrier"):
                    self._settle(node.arguments[0] if node.arguments else None)
                self._line(text.code, node.origin)
            elif self._is_written_in_place(node, text):
                self._waiting[node] = text
            else:
                self._declare(node, text)

    def _is_written_in_place(self, node: Node, text: _Code) -> bool:
        is_short = self._uses[node] == 1 and len(text.code) <= _MAX_IN_PLACE
        return node.op == "get" or (is_short and not node.op.startswith(_PINNED))

    def _nested(self, node: Node, body: Sequence[Node], opening: _Code) -> None:
        self._settle(None)  # or it would be computed at every turn, or declared out of a later reader's scope
        self._line(opening.code)
        self._indent += "    "
        self._block(body)
        self._indent = self._indent[4:]
        self._line("}")
