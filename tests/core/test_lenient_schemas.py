"""Read leniently, a loose or broken schema costs only its own keyword."""

import copy
import json
import math
import random

import pytest

from pyllama.core.grammar.schema import read_schema
from pyllama.errors import GrammarError
from tests.support import chats
from tests.support.grammars import generous, takes
from tests.support.schemas import FLAG, NULL, NUMBER, SCHEMAS, TEXT, WHOLE, array, record, ref
from tests.support.walks import random_document, walk

VOCAB = chats.vocab()
CODE = TEXT | {"pattern": "^[0-9]{5}$"}
LOOP = {"$ref": "#/properties/x"}


@pytest.mark.parametrize(
    ("broken", "good", "bad", "word"),
    [
        (array(ref("Lost"), maxItems=1), [{"a": 1}], [1, 2], "$ref"),
        ({"allOf": [ref("Lost"), record(a=FLAG)]}, {"lost": 1, "a": True}, {"lost": 1}, "$ref"),
        (WHOLE | {"$ref": "other.json#/a"}, 1, "a", "$ref"),
        (WHOLE | {"$ref": "#/required"}, 1, "a", "$ref"),
        (WHOLE | LOOP, 1, "a", "$ref"),
        (CODE | {"required": True}, "12345", "a", "required"),
        (record(a=FLAG) | {"required": ["a", 1]}, {"a": True}, {}, "required"),
        ({"type": "any", "maximum": 3}, "a", 4, "type"),
        ({"type": ["string", "file"], "maximum": 3}, [], 4, "type"),
        (record(a="string", b=FLAG), {"a": "x", "b": True}, {"a": "x", "b": 1}, "no schema"),
        ({"type": "object", "properties": []}, {"a": 1}, 1, "properties"),
        (array(None), [1], 1, "no schema"),
        (TEXT | {"pattern": "(", "maxLength": 1}, "a", "ab", "pattern"),
        (TEXT | {"minLength": "3", "maxLength": 1}, "a", "ab", "minLength"),
        (NUMBER | {"minimum": 0, "maximum": math.inf}, 1.5, -1, "maximum"),
        (WHOLE | {"multipleOf": 0, "minimum": 0}, 1, -1, "multipleOf"),
        (TEXT | {"enum": []}, "a", 1, "enum"),
        (TEXT | {"anyOf": []}, "a", 1, "anyOf"),
        (TEXT | {"enum": [1, 2]}, 1, 3, "type"),
        (WHOLE | {"minimum": 5, "maximum": 1}, 7, 4, "maximum"),
        (WHOLE | {"minimum": 0.2, "maximum": 0.8}, 1, 0, "maximum"),
        (TEXT | {"minLength": 2**40}, "a", 1, "minLength"),
        (CODE | {"maxLength": 2}, "ab", "abc", "pattern"),
        (array(CODE, minItems=2, maxItems=1), ["12345"] * 2, ["a", "b"], "maxItems"),
        (record(a=FLAG) | {"maxProperties": 0}, {"a": True}, {}, "maxProperties"),
        (record(a=FLAG) | {"additionalProperties": False, "minProperties": 2}, {"a": True, "b": 1}, {}, "Properties"),
        (record(a=FLAG) | {"required": ["b"], "additionalProperties": False}, {"b": 1}, {"b": 1, "a": 1}, "additional"),
        (record(a=FLAG, b=False), {"a": True}, {}, "required"),
        (record(a=FLAG, next=LOOP), {"a": True, "next": {"a": False}}, {"a": True, "next": {}}, "required"),
        (TEXT | {"allOf": [WHOLE]}, "a", 1, "allOf"),
    ],
)
def test_only_the_broken_keyword_is_left_out(broken, good, bad, word):
    schema = record(code=CODE, x=broken)
    start = generous(VOCAB, schema, lenient=True)
    assert takes(start, json.dumps({"code": "12345", "x": good}))
    for wrong in ({"code": "12345", "x": bad}, {"code": "SW1A", "x": good}, {"code": "12345"}):
        assert not takes(start, json.dumps(wrong))
    [problem] = read_schema(schema, lenient=True).left_out.problems
    assert word in problem
    assert "#/properties/x" in problem
    with pytest.raises(GrammarError):
        generous(VOCAB, schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "int"}, 1, "1"),
        ({"type": "dict", "properties": {"a": {"type": "float"}}}, {"a": 1.5}, {"a": "b"}),
        ({"type": "ARRAY", "items": {"type": ["STRING", None]}}, ["a", None], [1]),
        (TEXT | {"enum": ["a"], "nullable": True}, None, "b"),
        *(({key: [TEXT], "nullable": True}, good, 1) for key in ("anyOf", "oneOf", "allOf") for good in (None, "a")),
        *(({"$ref": "#/$defs/A", "nullable": True, "$defs": {"A": TEXT}}, good, 1) for good in (None, "a")),
        ({"const": "a", "nullable": True}, None, "b"),
        (array(TEXT, enum=["a", "b"]), ["b", "a"], ["c"]),
        ({"type": "array", "enum": ["a"], "nullable": True}, ["a"], "a"),
        (array(TEXT, enum=[["a"]]), ["a"], ["a", "a"]),
        ({"type": "object", "properties": [{"name": "a"}], "additionalProperties": False}, {"a": 1}, 1),
        (record(False, a=WHOLE | {"minimum": 5, "maximum": 1}), {"a": 5}, {"a": 4}),
        (record(False, a=False, b=NULL), {"b": None}, {"a": None}),
        (record(k={"enum": [1, 2]}) | {"anyOf": [record(k={"const": 1}), record(k={"const": 3})]}, {"k": 1}, {"k": 3}),
    ],
)
def test_what_a_loose_schema_means_is_kept(schema, good, bad):
    start = generous(VOCAB, schema, lenient=True)
    assert takes(start, json.dumps(good))
    assert not takes(start, json.dumps(bad))


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_sound_schema_loses_nothing(name):
    assert read_schema(SCHEMAS[name], lenient=True).left_out.problems == []


_JUNK = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    2**70,
    "",
    "a",
    "(",
    "#",
    "#/$defs",
    "#/properties/a",
    [],
    [None],
    ["a"],
    [[]],
    {},
]
_JUNK += [{"a": 1}, {"$ref": "#"}, [{"$ref": "#"}], [False], {"a": False}, {"syntax": "lark", "definition": "start: a"}]
_KEYS = [
    "type",
    "enum",
    "const",
    "required",
    "properties",
    "patternProperties",
    "additionalProperties",
    "items",
    "$ref",
]
_KEYS += ["prefixItems", "anyOf", "oneOf", "allOf", "not", "if", "then", "pattern", "format", "propertyNames", "$defs"]
_KEYS += [
    "minimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxItems",
    "minItems",
    "minProperties",
    "x-grammar",
]
_KEYS += ["maxProperties", "nullable", "dependencies", "additionalItems", "uniqueItems"]


def objects_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for each in inner for found in objects_in(each)]


def damaged(rng):
    schema = json.loads(json.dumps(random_document(rng, 2)))
    for _ in range(rng.randint(0, 4)):
        rng.choice(objects_in(schema) or [{}])[rng.choice(_KEYS)] = copy.deepcopy(rng.choice(_JUNK))
    return schema


def test_any_damaged_schema_gives_a_grammar_without_dead_ends():
    rng = random.Random(0)
    for _ in range(200):
        walk(VOCAB, generous(VOCAB, damaged(rng), lenient=True), rng)
