"""Proofs that the branches of a `oneOf` cannot overlap. A grammar can only follow it as an `anyOf`."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

from pyllama.core.grammar.schema_nodes import BRANCHING, Deadline, Node, as_node, listed, parts, type_of

_DEPTH = 6
_EFFORT = 2000  # comparisons for one pair of branches
_MEASURES = {
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
}


class Exclusion:
    """Each side has its own document, in which its references are found."""

    def __init__(self, written: Any, given: Any, path: str, deadline: Deadline) -> None:
        self._written, self._given, self._path = written, given, path
        self._effort, self._deadline = _EFFORT, deadline

    def holds(self, ours: Any, theirs: Any, depth: int = _DEPTH) -> bool:
        """True only if no value fits both."""
        self._deadline.check()
        self._effort -= 1
        if not depth or self._effort < 0:
            return False
        a = list(parts(self._written, as_node(ours, self._path), self._path))
        b = list(parts(self._given, as_node(theirs, self._path), self._path))
        if self._differ(a, b, depth):
            return True
        return any(all(self.holds(branch, theirs, depth - 1) for branch in each) for each in _splits(a)) or any(
            all(self.holds(ours, branch, depth - 1) for branch in each) for each in _splits(b)
        )

    def _differ(self, a: list[Node], b: list[Node], depth: int) -> bool:
        both = a + b
        types = {"null", "boolean", "number", "string", "array", "object"}
        for part in both:
            types &= {name.replace("integer", "number") for name in listed(part.get("type", list(types)))}
        if choices := [part["enum"] for part in both if "enum" in part] + [[p["const"]] for p in both if "const" in p]:
            common = set.intersection(*({_hashable(value) for value in each} for each in choices))
            types &= {type_of(value) for value in choices[0] if _hashable(value) in common}
        return all(
            self._objects_differ(a, b, depth) if name == "object" else name in _MEASURES and _is_empty(both, name)
            for name in types
        )

    def _objects_differ(self, a: list[Node], b: list[Node], depth: int) -> bool:
        return any(
            self.holds(_property(a, name), _property(b, name), depth - 1)
            for name in dict.fromkeys(name for part in a + b for name in part.get("required", []))
        )


def _hashable(value: Any) -> Hashable:
    """Equal if the values are."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _splits(side: list[Node]) -> Iterator[list[Node]]:
    """For each choice in a schema, its branches, joined with what the schema says besides."""
    plain = [{k: v for k, v in part.items() if k not in (*BRANCHING, "allOf", "$ref")} for part in side]
    for part in side:
        yield from ([{"allOf": [*plain, branch]} for branch in part[key]] for key in BRANCHING if key in part)


def _property(side: list[Node], name: str) -> Node:
    return {
        "allOf": [
            part.get("properties", {}).get(name, "patternProperties" in part or part.get("additionalProperties", True))
            for part in side
        ]
    }


def _is_empty(both: list[Node], type: str) -> bool:
    low, high = _MEASURES[type]
    lows, highs = [(p[low], False) for p in both if low in p], [(p[high], True) for p in both if high in p]
    if type == "number":  # in draft 4 these two were flags, and to pass them over is safe
        lows += [(bound, True) for p in both if not isinstance(bound := p.get("exclusiveMinimum", True), bool)]
        highs += [(bound, False) for p in both if not isinstance(bound := p.get("exclusiveMaximum", True), bool)]
    return max(lows, default=(-math.inf, False)) >= min(highs, default=(math.inf, True))
