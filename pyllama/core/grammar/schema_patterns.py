"""JSON Schema's `pattern`, which is searched for, as a regular expression that must match the whole text."""

import json
import re
from typing import NamedTuple

from pyllama.core.grammar.guidance import complaint, require_few_optional
from pyllama.errors import GrammarError
from pyllama.owner import owned_cache

MAX_NESTING = 100  # of groups

_ANY = "(?s:.*)"
_CLASS = r"\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]"
_FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")
_ITEM = re.compile(rf"\\.|{_CLASS}|{_FLAGS.pattern}|\((?:\?P?<\w+>|\?[a-zA-Z-]*:)?|\)\?{{0,2}}|.", re.DOTALL)
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z", r"\Z")
# ECMAScript, Python and Rust disagree on whether a few characters are white space. Those are never written.
_SURELY_SPACE, _PERHAPS_SPACE = r"[\s--\x85]", r"[\s\x1c-\x1f\ufeff]"
_SAFE = {r"\s": _SURELY_SPACE, r"\S": f"[^{_PERHAPS_SPACE}]"}
_SAFE_IF_NEGATED = {r"\s": _PERHAPS_SPACE, r"\S": f"[^{_SURELY_SPACE}]"}
_PLAIN_IN_A_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~"}  # to Rust these are operators


class _AnchorGroup(NamedTuple):
    """A group that holds an anchor."""

    opening: str
    branches: list[list["str | _AnchorGroup"]]


def require_enforceable(pattern: str) -> None:
    """Raises GrammarError with the cause."""
    require_few_optional(pattern)
    try:
        if found := complaint(f"start: {pattern_terminal(pattern)}"):
            raise GrammarError(found[1])
    except GrammarError:
        if found := complaint(f"start: %json {json.dumps({'pattern': pattern})}"):  # this one quotes it as given
            raise GrammarError(found[1].removeprefix("failed to compile JSON schema: ")) from None
        raise


def pattern_terminal(pattern: str) -> str:
    """A Lark terminal's expression for the texts in which the pattern is found."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(whole_match(pattern), 'dw')}/"


@owned_cache(256)  # formats come up again and again
def whole_match(pattern: str) -> str:
    """A regular expression without anchors, for the texts in which the pattern is found."""
    stack, has_dotall = [_AnchorGroup("(?:", [[]])], re.search(r"\(\?[a-zA-Z]*s", pattern)
    for item in _ITEM.findall(pattern):
        if item == "|":
            stack[-1].branches.append([])
        elif item[0] == "(" and not _FLAGS.fullmatch(item):
            stack.append(_AnchorGroup(item, [[]]))
            if len(stack) > MAX_NESTING:
                raise GrammarError(f"its groups are nested more than {MAX_NESTING} deep")
        elif item[0] == ")":
            if len(stack) == 1:
                raise GrammarError("it closes a group that is not open")
            closed = _closed(stack.pop(), is_optional=item != ")")
            stack[-1].branches[-1].append(closed)
        else:
            stack[-1].branches[-1].append(r"[^\n\r\u2028\u2029]" if item == "." and not has_dotall else _safe(item))
    if len(stack) > 1:
        raise GrammarError("it leaves a group open")
    return _written(stack[0], _ANY, _ANY)


def _safe(item: str) -> str:
    if item[0] != "[" or len(item) == 1:
        return _SAFE.get(item, item)
    changes = (_SAFE_IF_NEGATED if item[1] == "^" else _SAFE) | _PLAIN_IN_A_CLASS
    return "[" + re.sub(r"\\.|\[:\w+:\]|.", lambda part: changes.get(part[0], part[0]), item[1:], flags=re.DOTALL)


def _closed(group: _AnchorGroup, is_optional: bool) -> str | _AnchorGroup:
    if any(isinstance(item, _AnchorGroup) or item in _STARTS + _ENDS for branch in group.branches for item in branch):
        return _AnchorGroup(group.opening, group.branches + [[]] * is_optional)
    return _written(group, None, None) + "?" * is_optional


def _written(group: _AnchorGroup, before: str | None, after: str | None) -> str:
    """`before` and `after` are what may lie beyond a branch that has no anchor; None in the middle of a pattern."""
    return f"{group.opening}{'|'.join(_branch(branch, before, after) for branch in group.branches)})"


def _branch(items: list[str | _AnchorGroup], before: str | None, after: str | None) -> str:
    start, stop, flags = 0, len(items), ""
    while start < stop and isinstance(first := items[start], str):
        if _FLAGS.fullmatch(first):
            flags += first
        elif first in _STARTS and before is not None:
            before = ""
        else:
            break
        start += 1
    while start < stop and items[stop - 1] in _ENDS and after is not None:
        after, stop = "", stop - 1
    parts = []
    for at in range(start, stop):
        if isinstance(item := items[at], _AnchorGroup):
            is_first = at == start and (at == stop - 1 or items[at + 1] not in ("*", "+", "{"))
            parts.append(_written(item, before if is_first else None, after if at == stop - 1 else None))
        elif item in _STARTS + _ENDS:
            raise GrammarError("it has an anchor in its middle, or in a group that repeats")
        else:
            parts.append(item)
    before = None if parts and isinstance(items[start], _AnchorGroup) else before
    after = None if parts and isinstance(items[stop - 1], _AnchorGroup) else after
    return f"{flags}{before or ''}(?:{''.join(parts)}){after or ''}" if before or after else flags + "".join(parts)
