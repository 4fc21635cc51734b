"""Keeps the text that a template writes for its tools, which agents send again with every request.

A statement's text depends only on the variables that it reads, if these are plain data. So they are its key.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.runtime import Macro

from pyllama.lru import LruCache
from pyllama.owner import OwnedCache

MAX_KEPT = 1 << 22  # characters, for each template
NAME = "_memo"
_PURE_GLOBALS = ("dict", "namespace", "raise_exception", "range")
# What stands in a key for no value, and for a function that is the same in every rendering. These two are the only
# constants that `marshal` writes and JSON lacks, so no request's value can be taken for them.
_UNDEFINED, _FIXED = Ellipsis, StopIteration


class StatementMemo:
    """Wraps a template's outermost statements that read `tools` in calls of itself, and caches what they write."""

    def __init__(self, tree: nodes.Template, environment_globals: dict[str, Any]) -> None:
        self._globals = {name: environment_globals[name] for name in _PURE_GLOBALS}
        self._texts: OwnedCache[str] = OwnedCache(LruCache(64, max_size=MAX_KEPT, size_of=len))
        self._count = 0
        counts = Counter(macro.name for macro in tree.find_all(nodes.Macro))
        macros = [one for one in tree.body if isinstance(one, nodes.Macro) and counts[one.name] == 1]
        self._reads = {macro.name: set(_read_by(macro, set())) for macro in macros}
        self._wrap(tree)

    def _wrap(self, node: nodes.Template | nodes.If) -> None:
        bodies = [node.body]
        if isinstance(node, nodes.If):
            bodies += [node.else_, *(branch.body for branch in node.elif_)]
        for body in bodies:
            for at, statement in enumerate(body):
                if isinstance(statement, nodes.If):
                    self._wrap(statement)
                elif isinstance(statement, nodes.For | nodes.Output):
                    body[at] = self._wrapped(statement)

    def _wrapped(self, statement: nodes.Node) -> nodes.Node:
        names = set(_read_by(statement, set()))
        if "tools" not in names or (isinstance(statement, nodes.Output) and names.isdisjoint(self._reads)):
            return statement
        waiting = list(names)
        while waiting:
            more = self._reads.get(waiting.pop(), set()) - names
            names, waiting = names | more, [*waiting, *more]
        if "messages" in names or not names.isdisjoint(("caller", "kwargs", "varargs", "self")):
            return statement
        self._count += 1
        ordered = sorted(names)
        arguments = [
            nodes.Const(self._count),
            nodes.Const(" ".join(ordered)),
            *(nodes.Name(n, "load") for n in ordered),
        ]
        call = nodes.Call(nodes.EnvironmentAttribute(NAME), arguments, [], None, None)
        return nodes.CallBlock(call, [], [], [statement]).set_lineno(statement.lineno)

    def __call__(self, number: int, names: str, *values: Any, caller: Callable[[], str]) -> str:
        # A namespace, which the statement could change, is no plain data, so its text is not kept.
        return self._texts.get_or_make([number, *map(self._as_data, names.split(), values)], caller)

    def _as_data(self, name: str, value: Any) -> Any:
        if isinstance(value, Undefined):
            return _UNDEFINED
        is_own_macro = isinstance(value, Macro) and value.name == name and name in self._reads
        return _FIXED if is_own_macro or (name in self._globals and value is self._globals[name]) else value


def _read_by(node: nodes.Node, bound: set[str]) -> Iterator[str]:
    """The variables from outside that a node may read or change. `bound` gains those that it surely sets."""
    if isinstance(node, nodes.Name | nodes.NSRef):
        if node.name not in bound and getattr(node, "ctx", "load") == "load":
            yield node.name
    elif isinstance(node, nodes.Assign):
        yield from _read_by_all([node.node, node.target], bound)
        bound.update(_set_by(node.target))
    elif isinstance(node, nodes.For):
        yield from _read_by_all([node.iter, *node.else_], bound)
        inside = bound.union(_set_by(node.target))
        yield from _read_by_all([node.test] if node.test else [], inside)
        yield from _read_by_all(node.body, inside | {"loop"})
    elif isinstance(node, nodes.Macro):
        yield from _read_by_all(node.defaults, bound)
        yield from _read_by_all(node.body, bound.union(name.name for name in node.args))
    else:
        for _, value in node.iter_fields():
            children = value if isinstance(value, list) else [value]
            yield from _read_by_all([one for one in children if isinstance(one, nodes.Node)], bound)


def _read_by_all(block: Iterable[nodes.Node], bound: set[str]) -> Iterator[str]:
    inside = bound.copy()
    for node in block:
        yield from _read_by(node, inside)


def _set_by(target: nodes.Node) -> list[str]:
    return [target.name] if isinstance(target, nodes.Name) else [name.name for name in target.find_all(nodes.Name)]
