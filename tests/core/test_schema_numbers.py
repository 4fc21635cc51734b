"""Bounds and multiples, on both sides of every edge."""

import math
import random
from decimal import Decimal
from itertools import combinations_with_replacement, product

import pytest

from pyllama.core.grammar import Constraint
from pyllama.core.grammar.matcher import Matcher
from pyllama.errors import GrammarError
from tests.support import chats
from tests.support.schemas import NUMBER, WHOLE
from tests.support.walks import faults, hints_of, walk

VOCAB = chats.vocab()
BOUNDS = [-1e30, -2.25, -1, -1e-9, 0, 1e-30, 0.25, 0.5, 9.99, 10, 2**53, 1.5e300]
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def matcher_of(schema):
    try:
        return Matcher(Constraint.json_schema(schema), VOCAB)
    except GrammarError as error:
        if "no value fits" not in str(error):
            raise
        return None


def takes(start, text):
    return start is not None and (matcher := start.copy()).advance_by_text(text.encode()) and matcher.allows(VOCAB.eos)


def plain(number):
    return f"{Decimal(repr(number)):f}"


def check(schema, usual, rng):
    """The `usual` spellings are allowed just if they are valid. No other is unless it is."""
    start = matcher_of(schema)
    for text in usual:
        assert takes(start, text) == (not faults(text, schema)), (schema, text)
    odd = ["-0", "-0.0", "0.0", "0e0", "1e-400", "0." + "0" * 400 + "1", *hints_of(list(schema.values()))]
    odd += [text + more for text in usual for more in (".0", "0", "0" * 15 + "1", "9" * 16, "e0")]
    odd += [VOCAB.detokenize(walk(VOCAB, start, rng, usual), False, False).decode() for _ in range(2 * bool(start))]
    for text in odd:
        assert not takes(start, text) or not faults(text, schema), (schema, text)


def around(bound, kind):
    if abs(bound) >= 2**53:
        return [str(int(bound) * percent // 100) for percent in (99, 101)]
    near = [math.floor(bound) + offset for offset in (-1, 0, 1, 2)]
    if kind is NUMBER:
        near += [bound, *(float(f"{bound * factor:.4g}") for factor in (0.9, 0.999, 1.001))]
    return [plain(number or 0) for number in near]


@pytest.mark.parametrize("kind", [NUMBER, WHOLE], ids=["number", "integer"])
def test_a_grid_of_ranges(kind):
    rng = random.Random(0)
    ranges = [*combinations_with_replacement(BOUNDS, 2), *product(BOUNDS, [None]), *product([None], BOUNDS)]
    for low, high in ranges:
        for is_low_open, is_high_open in rng.sample([(False, False), (False, True), (True, False), (True, True)], 2):
            sides = [("minimum", low, is_low_open), ("maximum", high, is_high_open)]
            schema, is_old, usual = dict(kind), rng.random() < 0.25, []
            for key, bound, is_open in sides:
                if bound is not None:
                    exclusive = f"exclusive{key.title()}"
                    schema |= (
                        DRAFT_4 | {key: bound, exclusive: is_open} if is_old else {exclusive if is_open else key: bound}
                    )
                    usual += around(bound, kind)
            check(schema, usual, rng)


@pytest.mark.parametrize("step", [1, 2, 3, 7, 10, 15, 1000, 1024, 0.5, 0.25, 0.1, 0.01, 0.05, 0.125, 1.5, 2.5, 1e-8])
def test_multiples(step):
    rng, unit = random.Random(0), Decimal(repr(step))
    for kind, (low, high) in product([NUMBER, WHOLE], [(0, 4), (-3, 0), (-7, 5001), (1, None), (2, 3)]):
        schema = kind | {"multipleOf": step, "exclusiveMinimum": float(low * unit)}
        schema |= {} if high is None else {"exclusiveMaximum": float(high * unit)}
        values = [unit * (end + half * Decimal("0.5")) for end in (low, high or 9000) for half in range(-4, 5)]
        check(schema, [f"{value.normalize():f}" for value in values], rng)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.00000000000000000001", "0"),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.50", "0.0"),
        ({"exclusiveMaximum": 0}, "-0.001", "-0"),
        ({"exclusiveMaximum": 1}, "0.9999999999999999", "0.99999999999999999"),
        ({"exclusiveMinimum": 100}, "100.00000000000002", "100.000000000000001"),
        ({"minimum": 0, "maximum": 0.25}, "0.2", "0.26"),
        ({"minimum": 2**53 + 1}, "9007199254740994.0", "9007199254740993.0"),
        ({"exclusiveMinimum": 0, "maximum": 5e-324}, "0." + "0" * 323 + "5", "0." + "0" * 323 + "2"),
        ({"allOf": [{"exclusiveMinimum": 1}, {"minimum": 1, "maximum": 2}]}, "2", "1"),
        ({"allOf": [{"multipleOf": 0.25}, {"multipleOf": 0.1}]}, "1.5", "1.25"),
        ({"enum": [0, 0.5], "exclusiveMinimum": 0}, "0.5", "0"),
        ({"multipleOf": 0.07, "minimum": 0, "maximum": 1}, "0.21", "0.22"),
        ({"maximum": 10**400}, "1", "1" + "0" * 309 + ".0"),
        ({}, "1.5e-10", "1e999"),
        ({"const": 2**53 + 1}, "9007199254740993", "9007199254740992"),
        (WHOLE | {"minimum": 10**18}, str(10**18), str(10**18 - 1)),
        (WHOLE | {"format": "uint64"}, str(2**64 - 1), str(2**64)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_edges(schema, good, bad):
    start = matcher_of(NUMBER | schema)
    assert takes(start, good)
    assert not takes(start, bad)
