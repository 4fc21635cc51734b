"""Leaves out the keywords that contradict the rest of their schema, so that a value can still be written."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from pyllama.core.grammar.schema_cases import Case, Cases, Nodes
from pyllama.core.grammar.schema_nodes import PLACE, Node, resolve
from pyllama.errors import GrammarError

# Of keywords that contradict each other, the first here is kept. Any that is not here comes last.
_PRECEDENCE = ("enum", "const", "type", "$ref", "anyOf", "properties", "prefixItems", "items", "required", "allOf")


def loosen(cases: Cases) -> None:
    """Change the nodes that nothing fits, innermost first."""
    root, emptiness = cases.root[0], _Emptiness(cases)

    def fits(node: Node, key: str, value: Any) -> bool:
        node[key] = value
        emptiness.forget()
        return not emptiness.holds(node)

    for node in _innermost_first(root):
        is_exempt = node.get("enum") == [] or node.keys() == {"$ref", PLACE}  # `false` is meant; a target has its turn
        if (is_exempt and node is not root) or not emptiness.holds(node):
            continue
        given = {key: node.pop(key) for key in list(node) if key not in (PLACE, "$defs")}
        order = ("type",) * (node is root) + _PRECEDENCE
        for key in sorted(given, key=lambda key: order.index(key) if key in order else len(order)):
            if not fits(node, key, given[key]):
                cases.left_out.add(node[PLACE], f"no value fits {key!r} and the rest")
                if key != "required" or not fits(node, key, [name for name in given[key] if fits(node, key, [name])]):
                    del node[key]
        emptiness.forget()


def _innermost_first(root: Node) -> list[Node]:
    order, stack, seen = [], [(root, False)], set[int]()
    while stack:
        node, has_children = stack.pop()
        if has_children:
            order.append(node)
        elif id(node) not in seen and PLACE in node:  # the others are those of formats, which all schemas share
            seen.add(id(node))
            stack += [(node, True), *((child, False) for child in _children(root, node) if isinstance(child, dict))]
    return order


def _children(root: Node, node: Node) -> Iterator[Node | bool | None]:
    if "$ref" in node:
        yield resolve(root, node["$ref"], "#")
    for key in ("properties", "patternProperties"):
        yield from node.get(key, {}).values()
    for key in ("allOf", "anyOf", "prefixItems"):
        yield from node.get(key, ())
    yield from map(node.get, ("items", "additionalProperties", "propertyNames"))


class _Emptiness:
    """Tells whether no value fits a node. A value that must hold another like it has no end, and so does not fit."""

    def __init__(self, cases: Cases) -> None:
        self._cases = cases
        self._known: dict[tuple[int, ...], bool] = {}  # one that is being looked into counts as empty

    def forget(self) -> None:
        self._cases.forget()
        self._known.clear()

    def holds(self, node: Node) -> bool:
        try:
            return self._is_empty((node,))
        except RecursionError:
            return False
        except GrammarError:  # its choices combine in too many ways
            self._cases.deadline.check()
            self.forget()
            return True

    def _is_empty(self, nodes: Nodes) -> bool:
        self._cases.deadline.check()
        if (key := tuple(map(id, self._cases.followed(nodes)))) in self._known:
            return self._known[key]
        self._known[key] = is_empty = True
        try:
            is_empty = all(map(self._is_case_empty, self._cases.of(nodes)))
        finally:
            if is_empty:  # perhaps only as long as another is taken to be
                del self._known[key]
            else:
                self._known[key] = False
        return is_empty

    def _is_case_empty(self, case: Case) -> bool:
        if case.constants is not None or case.type in ("null", "boolean"):
            return False
        if case.type == "number":
            return case.numbers().is_empty()
        if case.type == "string":
            return case.has_no_string()
        low, high = case.limits("Items" if case.type == "array" else "Properties")
        required = dict.fromkeys(chain(*case.all("required"))) if case.type == "object" else {}
        if high is not None and high < max(low, len(required)):
            return True
        if case.type == "array":
            count = min(low, 1 + max(map(len, case.all("prefixItems")), default=0))
            return any(self._is_empty(case.item(at)) for at in range(count))
        if any(self._is_empty(self._cases.member(case, name)) for name in required):
            return True
        return low > len(required) and not self._has_unlisted(case) and self._count_listed(case) < low

    def _has_unlisted(self, case: Case) -> bool:
        """Whether an object is seen to allow names that it does not list."""
        if all(each.constants or each.has_no_string() for each in self._cases.names(case)):
            return False
        if not (patterns := list(chain(*case.all("patternProperties")))):
            return not self._is_empty(case.member(None, ()))
        return not case.all("propertyNames") and not any(self._is_empty(case.member(None, [p])) for p in patterns)

    def _count_listed(self, case: Case) -> int:
        constants = (each.constants or () for each in self._cases.names(case))
        names = set(chain(*case.all("required"), *case.all("properties"), *constants))
        return sum(not self._is_empty(self._cases.member(case, name)) for name in names)
