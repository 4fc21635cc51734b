"""Whatever path a model takes through a schema's grammar, the result is valid."""

import json
import random
import re
from itertools import combinations, product
from pathlib import Path

import pytest

from pyllama.core.grammar import Constraint
from pyllama.core.grammar.matcher import Matcher
from pyllama.core.grammar.schema_formats import INTEGER_FORMATS, STRING_FORMATS
from pyllama.errors import GrammarError
from tests.support import chats
from tests.support.grammars import matches
from tests.support.schemas import FLAG, KEYWORDS, NULL, TEXT, WHOLE, record, ref
from tests.support.walks import INTEGER_CHECKS, STRING_CHECKS, faults, hints_of, random_document, walk

VOCAB = chats.vocab()
PAGE = (Path(__file__).parents[2] / "docs" / "grammars.md").read_text(encoding="utf-8")
FREE_FORMATS = {"password", "binary", "path", "file-path", "directory-path"}


def texts(schema, count, hints=None):
    start, rng, hints = Matcher(Constraint.json_schema(schema), VOCAB), random.Random(0), hints or hints_of(schema)
    for _ in range(count):
        if tokens := walk(VOCAB, start, rng, hints):
            yield VOCAB.detokenize(tokens, False, False).decode()


def documented(heading):
    """The rows of the table under a heading: the names in the first column, and the second."""
    table = PAGE.split(f"\n| {heading} |")[1].split("\n\n")[0]
    return [(re.findall("`(.+?)`", row.split(" | ")[0]), row.split(" | ")[1]) for row in table.split("\n")[2:]]


def test_every_keyword_and_format_of_the_manual_has_a_case():
    enforced = {
        name for names, treatment in documented("Keywords") if treatment.startswith("Enforced") for name in names
    }
    assert enforced == KEYWORDS.keys()
    formats = {name for names, _ in documented("Formats") for name in names} | {f"uuid{n}" for n in range(2, 8)}
    assert formats == {*STRING_CHECKS, *INTEGER_CHECKS, *FREE_FORMATS} == {*STRING_FORMATS, *INTEGER_FORMATS}


@pytest.mark.parametrize("keyword", KEYWORDS)
def test_a_keyword_is_enforced(keyword):
    for schema in KEYWORDS[keyword]:
        found = list(texts(schema, 25))
        assert len(found) > 20
        assert [(text, faults(text, schema)) for text in found if faults(text, schema)] == []
    schema = KEYWORDS[keyword][0]  # the same walks do break it when the grammar does not know of it
    without = {key: value for key, value in schema.items() if key != keyword}
    assert any(faults(text, schema) for text in texts(without, 100, hints_of(schema)))


@pytest.mark.parametrize("name", [*STRING_CHECKS, *INTEGER_CHECKS])
def test_a_format_is_enforced(name):
    schema = (TEXT if name in STRING_CHECKS else WHOLE) | {"format": name}
    hints = [str(sign * 2**bits) for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
    found = list(
        texts(schema, 15, [*hints, "1900-02-29", "-04-31", "24:00", "256", "01", "a" * 64, "-.", "xn--", "=", "1:" * 8])
    )
    assert len(found) > 10
    assert [text for text in found if faults(text, schema)] == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("date-time", "2024-02-29T23:59:59.123456+05:30"),
        ("duration", "P1Y2M3DT4H5M6S"),
        ("email", "first.last+tag@mail.example.org"),
        ("hostname", "a-1.example.org"),
        ("ipv6", "2001:db8::8a2e:370:7334"),
        ("ipv6", "::ffff:192.0.2.1"),
        ("uri", "https://user:pw@example.org:8080/a/b%20c?q=1&r=/x#top"),
        ("uri", "file:///etc/hosts"),
        ("uri", "urn:isbn:0451450523"),
        *(("uri-reference", text) for text in ("https://example.org/", "/a/b", "../a:b?c", "#top", "//example.org")),
        ("uuid4", "f47ac10b-58cc-4372-a567-0e02b2c3d479"),
    ],
)
def test_usual_values_of_a_format_can_be_written(name, text):
    assert matches(VOCAB, Constraint.json_schema({"format": name}), json.dumps(text))


def test_keywords_in_random_combinations():
    rng, kept = random.Random(0), 0
    for _ in range(150):
        schema = random_document(rng, 2)
        try:
            found = list(texts(schema, 3))
        except GrammarError as error:
            if "the JSON Schema cannot be used" not in str(error):  # such as a dead end
                raise
            continue
        kept += bool(found)
        assert [text for text in found if faults(text, schema)] == [], schema
    assert kept > 75


@pytest.mark.parametrize("others", [{}, {"additionalProperties": NULL}], ids=["closed", "open"])
@pytest.mark.parametrize("required", [[], ["b"]])
def test_just_the_right_numbers_of_properties_can_be_written(others, required):
    for low, high in [(low, high) for low, high in product(range(4), [1, 2, 3, 9]) if low <= high]:
        schema = record(False, a=NULL, b=NULL, c=NULL) | others
        schema |= {"required": required, "minProperties": low, "maxProperties": high}
        constraint = Constraint.json_schema(schema)
        for names in [names for size in range(5) for names in combinations("abc" + "x" * bool(others), size)]:
            text = json.dumps(dict.fromkeys(names))
            assert matches(VOCAB, constraint, text) == (not faults(text, schema)), (schema, text)


def chain(keyword, other):
    return ref(0) | {"$defs": {str(at): {keyword: [other, ref(at + 1)]} for at in range(500)} | {"500": FLAG}}


OPEN = record(a=FLAG) | {"additionalProperties": WHOLE}
MUTUAL = {"a": {"anyOf": [ref("b"), NULL]}, "b": {"anyOf": [ref("a"), FLAG]}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (OPEN, r'{"a": true, "\n": 1}', r'{"a": true, "\u0061": 1}'),
        (OPEN | {"properties": {"a": FLAG, "\n": FLAG}}, r'{"a": true, "\n": true}', r'{"a": true, "\u000a": 1}'),
        (OPEN | {"required": [], "minProperties": 2}, '{"a": true, "x": 1}', '{"x": 1, "x": 1}'),
        ({"patternProperties": {"^x": FLAG}}, '{"x": true, "y": 1}', r'{"\u0078": 1}'),
        ({"patternProperties": {"^x": WHOLE, "y$": {"minimum": 3}}}, '{"x": 1, "xy": 3}', '{"xy": 1}'),
        ({"prefixItems": [FLAG], "additionalItems": False}, "[true]", "[1]"),
        ({"maxLength": 1}, '"🦙"', r'"\ud83e"'),
        ({"minLength": 2}, '"🦙🦙"', r'"\ud83e\udd99"'),
        ({"pattern": "^a.b$"}, '"a b"', r'"a\rb"'),
        ({"pattern": r"^\S$"}, '"é"', r'"\u001c"'),
        ({"pattern": "(^|/)a(/|$)"}, '"x/a"', '"xa"'),
        ({"pattern": "^[^a&&b]$"}, '"c"', '"a"'),
        ({"pattern": "(?i)^ab?$"}, '"AB"', '"xab"'),
        ({"pattern": r"^\d{20}$"}, f'"{"1" * 20}"', '"1"'),
        (record(False, a={"$ref": "#/$defs/a"}) | {"$defs": {"a": record(a={"$ref": "#/$defs/a"})}}, "{}", '{"a": {}}'),
        (record(False, a={"$ref": "#", "maxProperties": 0}), '{"a": {}}', '{"a": {"a": {}}}'),
        ({"anyOf": [{"$ref": "#"}, FLAG]}, "true", "1"),
        (record(a=ref("a"), b=ref("b")) | {"$defs": MUTUAL}, '{"a": true, "b": null}', '{"a": true, "b": 1}'),
        (chain("allOf", {"minimum": 0}), "true", "null"),
        (chain("anyOf", NULL), "true", "1"),
        ({"format": "int8"}, "127", "128"),
        ({"format": "uri-reference"}, '"./1:a"', '"1:a"'),
        (TEXT | dict.fromkeys(("format", "pattern", "multipleOf", "minProperties", "propertyNames")), '"a"', "1"),
    ],
)
def test_edges(schema, good, bad):
    constraint = Constraint.json_schema(schema)
    assert matches(VOCAB, constraint, good)
    assert not matches(VOCAB, constraint, bad)


def test_patterns_that_overlap_in_too_many_ways_are_refused():
    with pytest.raises(GrammarError, match="'patternProperties' cannot be enforced"):
        Constraint.json_schema({"patternProperties": dict.fromkeys("abcdefghijklmnopqrst", FLAG)})


def test_any_pattern_is_refused_or_means_what_it_does_to_python():
    rng, kept = random.Random(0), 0
    pieces = ["a", "b", "a", ".", "^", "$", "|", "(", "(?:", ")", ")", ")?", ")*", "+", "[^a]", r"\$", "[$^]"]
    samples = ["".join(letters) for size in range(4) for letters in product("ab$", repeat=size)]
    for _ in range(400):
        pattern = "".join(rng.choices(pieces, k=rng.randint(0, 7)))
        try:
            start = Matcher(Constraint.json_schema({"pattern": pattern}), VOCAB)
        except GrammarError:
            continue
        if re.search(r"[+*?]\+", pattern):  # possessive only to Python
            continue
        kept += 1
        for text in samples:
            assert start.copy().advance_by_text(f'"{text}"'.encode()) == bool(re.search(pattern, text)), (pattern, text)
    assert kept > 50
