"""An object's properties in any order, as llguidance's parametric rules: 64 bits note which have been written."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from pyllama.core.grammar.lark_rules import Production

_BITS = 64
_ALWAYS = "ge(_,0)"  # llguidance inlines a rule with one production and no condition, and then loses its parameter


class Members(NamedTuple):
    """The rules for an object's properties, and how many may be written besides the required ones."""

    required: Sequence[str]
    optional: Sequence[str]
    unlisted: str | None
    more_unlisted: str  # one or more, each after a separator
    low: int
    high: int | None
    counts_repeats: bool  # or else all the unlisted count as one towards `low`, since a model may give a name twice


class _Layout(NamedTuple):
    """From its lowest bit, the parameter has these."""

    required: int  # a bit for each
    optional: int  # a bit for each
    other: int  # one bit, for any property that has none of its own
    required_count: int  # a counter of the required that have no bit
    other_count: int  # a counter of those that are not required


def any_order(
    members: Members, separator: str, reserve: Callable[[], str]
) -> tuple[list[Production], dict[str, list[Production]]]:
    """The productions for all the members, and the parametric rules that they use, named by `reserve`."""
    layout, low, high = _layout(members), members.low, members.high
    other = layout.required + layout.optional
    required_count = _field(other + layout.other, layout.required_count)
    count = _field(before_count := other + layout.other + layout.required_count, layout.other_count)
    rest = after = reserve()
    lead, rules, start = "", {}, [[f"{rest}::0"]]
    if separator:  # a rule of its own, so that it is offered only if a property can follow
        written = _field(0, before_count)
        rules[name := reserve()] = [['""', f"%if eq({written},0)"], [separator, f"%if ne({written},0)"]]
        lead = f"{name}::_"
    if members.unlisted and not layout.other_count:  # a loop, as right recursion takes quadratic time
        rules[after := reserve()] = [[f"{rest}::_"], [members.more_unlisted, f"{rest}::_"]]
        start.append([members.unlisted, f"{after}::{1 << other}"])

    is_whole = [f"is_ones({_field(0, layout.required)})"] if layout.required else [_ALWAYS]
    required, others = [], []
    for at, member in enumerate(members.required):
        if at < layout.required:
            required.append([lead, member, f"{after}::set_bit({at})", f"%if bit_clear({at})"])
        else:
            required.append([lead, member, f"{after}::incr({required_count})"])
    if layout.required_count:
        is_whole.append(f"ge({required_count},{len(members.required) - layout.required})")
    for at, member in enumerate(members.optional, layout.required):
        others.append([lead, member, f"{after}::set_bit({min(at, other)})", f"%if bit_clear({at})" * (at < other)])

    leaves_room = ""  # for the properties that count
    if low and members.unlisted and not members.counts_repeats and layout.optional == len(members.optional):
        is_whole.append(enough := f"bit_count_ge({_field(layout.required, layout.optional + 1)},{low})")
        if high is not None:
            leaves_room = f"%if or(bit_clear({other}),or({enough},le({count},{high - low + 1})))"
    elif low:
        is_whole.append(f"ge({count},{low})")
    if layout.other_count:  # a production can change the parameter in only one way, so counting takes a rule
        others += [[lead, members.unlisted, f"{rest}::set_bit({other})", leaves_room]] if members.unlisted else []
        rules[counted := reserve()] = [[*each, condition or f"%if {_ALWAYS}"] for *each, condition in others]
        others = [[f"{counted}::incr({count})", "" if high is None else f"%if lt({count},{high})"]]
    rules[rest] = [['""', "%if " + reduce(lambda a, b: f"and({a},{b})", is_whole)], *required, *others]
    return start, rules


def _layout(members: Members) -> _Layout:
    """Where the bits run out, the last names have none, and so can be given twice."""
    required, optional = len(members.required), len(members.optional)
    count = max(members.low, members.high or 0).bit_length() or int(members.high == 0)
    other = int(bool(members.unlisted) or required + optional + count > _BITS)
    free = _BITS - count - other
    required_count = required.bit_length() if required > free else 0
    required = min(required, free - required_count)
    return _Layout(required, min(optional, free - required_count - required), other, required_count, count)


def _field(start: int, size: int) -> str:
    return f"[{start}:{start + size}]"
