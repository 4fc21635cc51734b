"""The numbers that a schema allows, and their spellings in Lark.

llguidance's own ranges let an exclusive bound through and miss some valid numbers, so they are not used for fractions.
A number must be in range both as an exact decimal and as the double that a client reads.
"""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple, Self

from pyllama.core.grammar.guidance import complaint
from pyllama.core.grammar.lark_rules import Rules, either, json_term
from pyllama.core.grammar.schema_nodes import Node
from pyllama.errors import GrammarError

MAX_SAFE_INTEGER = 2**53 - 1  # how far numbers go on a side that has no bound
MAX_LONG = 10**20 - 1  # or if generous, since ids of 64 bits are common
MAX_PLACES = 16  # as in llama.cpp, so that a small model cannot write digits for ever
MAX_LISTED = 200  # multiples that are spelled out one by one
MAX_ENDINGS = 1000  # and last digits of multiples
MAX_POWER = 30  # of ten, either way, in a number that has both bounds and an exponent
MAX_DIVISOR = 100_000  # llguidance's work grows with the digits of a `multipleOf`

_MAX_DOUBLE = Fraction(sys.float_info.max)
_MIN_DOUBLE = Fraction("5e-324")
_EXACT = Context(prec=1000)
_WHOLE = "(0|[1-9][0-9]*)"
_EXPONENT = r"[eE](-[0-9]{1,3}|\+?([01]?[0-9]{1,2}|2[0-8][0-9]))"  # short of infinity
_ANY_NUMBER = rf"/-?(0|[1-9][0-9]{{0,15}})(\.[0-9]{{1,{MAX_PLACES}}})?({_EXPONENT})?/"
_LONG_NUMBER = rf"/-?(0|[1-9][0-9]{{0,19}})(\.[0-9]{{1,{2 * MAX_PLACES}}})?/"  # a double can need 17 digits after zeros
_MANTISSA = rf"/[1-9](\.[0-9]{{1,{MAX_PLACES}}})?/"


class Numbers(NamedTuple):
    """A range whose bounds are inclusive, or the multiples of `step` in it."""

    low: Fraction | None
    high: Fraction | None
    step: Fraction | None
    is_integer: bool
    generous: bool = False  # they may have more digits. Typed clients refuse an integer with .0 or an exponent.

    @classmethod
    def of(cls, nodes: Sequence[Node], is_integer: bool) -> Self:
        """Those that all the nodes allow."""
        lows = [low for node in nodes for low in _lower_bounds(node, "minimum", 1, is_integer)]
        highs = [-low for node in nodes for low in _lower_bounds(node, "maximum", -1, is_integer)]
        steps = [_exact(node["multipleOf"]) for node in nodes if "multipleOf" in node] + [Fraction(1)] * is_integer
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)) or 1)
        return cls(max(lows, default=None), min(highs, default=None), step if steps else None, is_integer)

    def holds(self, number: float) -> bool:
        if isinstance(number, float) and not math.isfinite(number):
            return False
        value = _exact(number)
        is_in_range = (self.low is None or value >= self.low) and (self.high is None or value <= self.high)
        return is_in_range and (self.step is None or value % self.step == 0)

    def is_empty(self) -> bool:
        low, high = self._ends()
        return low > high

    def _ends(self) -> tuple[Fraction, Fraction]:
        """The least and greatest that are written."""
        other = abs(self.low or self.high or Fraction(0))
        reach = min(_MAX_DOUBLE, max(Fraction(MAX_LONG if self.generous else MAX_SAFE_INTEGER), 1000 * other))
        low = -reach if self.low is None else max(self.low, -_MAX_DOUBLE)
        high = reach if self.high is None else min(self.high, _MAX_DOUBLE)
        if step := self.step:
            return math.ceil(low / step) * step, math.floor(high / step) * step
        return low, high

    def terms(self, rules: Rules) -> list[str]:
        """Lark's alternatives for these numbers. Raises GrammarError if the step cannot be enforced."""
        generous = self.generous
        if self[:3] == (None, None, None):
            return [rules.terminal(_ANY_NUMBER), *([rules.terminal(_LONG_NUMBER)] if generous else [])]
        step, (low, high) = self.step, self._ends()
        if low > high:
            return []
        others = []
        if step is None or (self.is_integer and step == 1):
            plain = self._between(low, high)
            others = (
                [rules.terminal(found)]
                if generous and not step and (found := self._scientific(low, high, rules))
                else []
            )
        elif endings := _multiples_by_ending(step):
            plain = f"{self._between(low, high)} & {endings}"
        elif high - low < MAX_LISTED * step:
            plain = self._listed([low + at * step for at in range((high - low) // step + 1)])
        else:
            return self._multiples_by_remainder(low, high, step, rules)
        return [rules.terminal(plain), *others]

    def _scientific(self, low: Fraction, high: Fraction, rules: Rules) -> str:
        """A terminal's expression, which may be empty, for the numbers in scientific notation."""
        options = []
        for sign, least, most in (("", low, high), ('"-" ', -high, -low)):
            least = max(least, Fraction(10) ** -MAX_POWER)
            if least > (most := min(most, Fraction(10) ** MAX_POWER)):
                continue
            first, last = _power(least), _power(most)
            spans = {(first, first), (last, last)} | ({(first + 1, last - 1)} if last > first + 1 else set())
            for start, stop in sorted(spans):
                bottom, top = max(least / Fraction(10) ** start, Fraction(1)), most / Fraction(10) ** stop
                digits = rules.terminal(_MANTISSA)
                digits += f" & ({_above(bottom)} | /{_spellings(bottom)}/)" if bottom > 1 else ""
                digits += f" & ~{_above(top)}" if top < 10 else ""
                options.append(f"{sign}({digits}) {_exponents(start, stop)}")
        return " | ".join(options)

    def _between(self, low: Fraction, high: Fraction) -> str:
        positive = [self._magnitudes(max(low, Fraction(0)), high)] if high >= 0 else []
        negative = [f'"-" ({self._magnitudes(max(-high, Fraction(0)), -low)} & ~/[0.]*/)'] if low < 0 else []
        return either(positive + negative)

    def _magnitudes(self, low: Fraction, high: Fraction) -> str:
        places = max(2 * MAX_PLACES if low == _MIN_DOUBLE else _places(low), _places(high), _places(self.step or high))
        places = max(places, 2 * MAX_PLACES * self.generous)
        shape = f"/{_WHOLE}/" if self.is_integer else rf"/{_WHOLE}(\.[0-9]{{1,{places}}})?/"
        floor = f" & ({_above(low)} | /{_spellings(low)}/)" if low else ""
        return f"({shape}{floor} & ~{_above(high)})"

    def _listed(self, values: list[Fraction]) -> str:
        return f"/{'|'.join(_text(value) if self.is_integer else _spellings(value) for value in values)}/"

    def _multiples_by_remainder(self, low: Fraction, high: Fraction, step: Fraction, rules: Rules) -> list[str]:
        """llguidance divides. It misses the numbers whose digits begin a bound, so those are listed."""
        places = len(_text(step).partition(".")[2])
        reach = (Fraction(10**15, 10**places) if places else MAX_SAFE_INTEGER) // step * step  # doubles hold these
        low, high = max(low, -reach), min(high, reach)
        if step * 10**places > MAX_DIVISOR or places > 8 or low >= high:
            raise GrammarError(f"{_text(step):.40} has too many digits, or too many multiples in the range")
        kind = "number" if places else "integer"
        schema = {"type": kind, "minimum": float(low), "maximum": float(high), "multipleOf": float(step)}
        if found := complaint(f"start: {json_term(schema)}"):
            raise GrammarError(found[1].removeprefix("failed to compile JSON schema: "))
        starts = [Fraction(int(bound * 10**at), 10**at) for bound in (low, high) for at in range(places + 1)]
        missed = [value for value in starts if low <= value <= high and value % step == 0]
        return [rules.rule(json_term(schema)), rules.terminal(self._listed(missed))]


def number_literal(number: float, generous: bool = False) -> str:
    """A terminal's expression for a constant. If `generous`, a float may have more zeros, or an exponent."""
    if isinstance(number, int):
        return f'"{number}"'
    value = _exact(number)
    options = [f'"{text}"' for text in dict.fromkeys([_text(value), repr(number)])]
    if generous:
        options.append(f"/{_spellings(value)}/")
        if value and abs(value) <= MAX_SAFE_INTEGER:
            power = _power(abs(value))
            options.append(f"/{_spellings(value / Fraction(10) ** power)}/ {_exponents(power, power)}")
    return " | ".join(options)


def _power(value: Fraction) -> int:
    """The exponent of a positive number in scientific notation."""
    return Decimal(_text(value)).adjusted()


def _exponents(first: int, last: int) -> str:
    sides = {"-": range(max(-last, 1), -first + 1), r"\+?": range(max(first, 0), last + 1)}
    options = [f"{sign}0?({'|'.join(map(str, powers))})" for sign, powers in sides.items() if powers]
    return f"/[eE]({'|'.join(options)})/"


def _exact(number: float) -> Fraction:
    """The decimal that a float stands for. A huge one is whole, and some clients compare whole numbers exactly."""
    return Fraction(repr(number) if isinstance(number, float) and abs(number) <= MAX_SAFE_INTEGER else number)


def _lower_bounds(node: Node, key: str, sign: int, is_integer: bool) -> Iterator[Fraction]:
    """Inclusive forms of a node's bounds on one side, times `sign`. In draft 4 the exclusive keyword is a flag."""
    exclusive = node.get(f"exclusive{key.title()}", False)
    if key in node:
        yield _inclusive(sign * node[key], exclusive is True, is_integer)
    if not isinstance(exclusive, bool):
        yield _inclusive(sign * exclusive, True, is_integer)


def _inclusive(bound: float, is_exclusive: bool, is_integer: bool) -> Fraction:
    if abs(bound) > _MAX_DOUBLE or (is_exclusive and bound == _MAX_DOUBLE):
        return _MAX_DOUBLE * (2 if bound > 0 else -1)
    if is_integer and not is_exclusive:
        return _exact(bound)
    double = float(bound)
    return _exact(math.nextafter(double, math.inf) if is_exclusive or double < bound else double)


def _text(value: Fraction) -> str:
    return f"{_EXACT.divide(Decimal(value.numerator), Decimal(value.denominator)):f}"


def _places(value: Fraction) -> int:
    """How many a number needs so as to come near this bound."""
    fraction = _text(value).partition(".")[2]
    return max(len(fraction), MAX_PLACES + (len(fraction) - len(fraction.lstrip("0")) if value < 1 else 0))


def _literal(digits: str) -> str:
    return re.sub("0{9,}", lambda zeros: f"0{{{len(zeros[0])}}}", digits).replace(".", r"\.")


def _spellings(value: Fraction) -> str:
    """A regular expression for one number, with or without more zeros."""
    text = _text(value)
    return _literal(text) + (f"0{{0,{MAX_PLACES}}}" if "." in text else rf"\.0{{1,{MAX_PLACES}}}|{text}")


def _above(bound: Fraction) -> str:
    """A terminal's expression that, among well-formed numbers without a sign, holds those above the bound."""
    whole, _, fraction = _text(bound).partition(".")
    digits = f"{whole}.{fraction}"
    later = [f"{_literal(digits)}0*[1-9]"]  # in the order of a dictionary
    for run in re.finditer("0+|[1-8]", digits):
        later.append(f"{_literal(digits[: run.start()])}0{{0,{len(run[0]) - 1}}}[{int(run[0]) + 1}-9]")
    same_length = rf"/[0-9]{{{len(whole)}}}(\.[0-9]*)?/"
    return f"(/[0-9]{{{len(whole) + 1}}}[0-9.]*/ | ({same_length} & /({'|'.join(later)})[0-9.]*/))"


def _multiples_by_ending(step: Fraction) -> str | None:
    """A terminal's expression for the multiples, if their last digits tell them, as with 0.25 and 10."""
    whole, _, fraction = _text(step).partition(".")
    divisor, places = int(whole + fraction), len(fraction)
    size = next((size for size in range(len(str(divisor)) + 4) if 10**size % divisor == 0), None)
    if size is None or 10**size // divisor > MAX_ENDINGS:
        return None
    options = []
    for multiple in range(0, 10**size, divisor):
        ending = f"{multiple:0{size}}" if size else ""
        head, tail = ending[: max(size - places, 0)], ending[max(size - places, 0) :].rstrip("0")
        free = max(places - size, 0)
        options += [
            start + end
            for start in ([f"[0-9]*{head}", str(int(head))] if head else ["[0-9]+"])
            for end in ([rf"\.[0-9]{{{free}}}{tail}0*"] if tail else ["", rf"\.[0-9]{{0,{free}}}0*"])
        ]
    return f"/-?({'|'.join(options)})/"
