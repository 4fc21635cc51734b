import json
import random
from datetime import datetime, time
from types import MappingProxyType
from uuid import UUID

import jsonschema
import numpy as np
import pytest

from pyllama.core.grammar import Constraint, constrained, lark_json, schema_nodes
from pyllama.core.sampling.choosers import Dist, Greedy
from pyllama.errors import GrammarError
from tests.support import tiny
from tests.support.grammars import matches, vocab_of
from tests.support.schemas import FLAG, NULL, NUMBER, SCHEMAS, TEXT, WHOLE, array, formatted, record, ref


@pytest.fixture(scope="module")
def vocab(tiny_path):
    return vocab_of(tiny_path)


def babble(vocab, constraint, seed):
    """From a model that knows nothing, but likes more and more to close what it opened."""
    sampler, logits, tokens = constrained(Dist(seed), vocab, constraint), np.zeros(len(vocab), np.float32), []
    while not tokens or tokens[-1] not in vocab.roles.eog:
        logits[[*tiny.byte_tokens(b'"]},@'), vocab.eos]] = min(len(tokens) / 30, 6) + seed % 3
        tokens.append(sampler.sample(logits))
        assert len(tokens) < 5000, vocab.detokenize(tokens, False, False)
    return b"".join(vocab.piece(token, False) for token in tokens).decode()


def validate(text, schema):
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


@pytest.mark.parametrize("name", SCHEMAS)
def test_output_validates(vocab, name):
    constraint = Constraint.json_schema(SCHEMAS[name])
    for seed in range(6):
        validate(babble(vocab, constraint, seed), SCHEMAS[name])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def properties():
        listed = {name: inner() for name in rng.sample("abc", rng.randint(1, 2))}
        closing = rng.choice([{}, {}, {"additionalProperties": False}, {"additionalProperties": FLAG}])
        return {"properties": listed, "required": rng.sample("abc", rng.randint(0, 2)), **closing}

    low = rng.randint(-3, 3)
    leaves = [FLAG, NULL, WHOLE, {}, {"const": low}, {"enum": ["a", 1, None]}, TEXT | {"maxLength": abs(low)}]
    leaves += [NUMBER | {"minimum": low, "exclusiveMaximum": low + 1}, {"required": ["a"]}, {"minimum": low}]
    makers = [
        properties,
        lambda: {"type": "object"} | properties(),
        lambda: array(inner(), maxItems=2),
        lambda: {rng.choice(["anyOf", "oneOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: properties() | {rng.choice(["anyOf", "oneOf", "allOf"]): [properties(), properties()]},
    ]
    return rng.choice(makers)() if depth and rng.random() < 0.8 else rng.choice(leaves)


def test_random_schemas_are_refused_or_kept_to(vocab):
    rng, kept = random.Random(0), 0
    for _ in range(100):
        schema = random_schema(rng, 2)
        try:
            constraint = Constraint.json_schema(schema)
        except GrammarError:
            continue
        kept += 1
        for seed in range(3):
            validate(babble(vocab, constraint, seed), schema)
    assert kept > 50


def test_formats_are_ones_that_python_reads(vocab):
    constraint = Constraint.json_schema(formatted("date-time", "time", "uuid4"))
    for seed in range(20):
        value = json.loads(babble(vocab, constraint, seed))
        assert datetime.fromisoformat(value["date-time"]).tzinfo
        assert time.fromisoformat(value["time"]).tzinfo
        assert UUID(value["uuid4"]).version == 4


PAIR = record(z=WHOLE, a=array(FLAG))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PAIR, '{"z": 1, "a": [true, false]}', '{"a": [], "z": 1}'),
        (PAIR, '{"z": 1, "a": []}', '{"z":1,"a":[]}'),
        (PAIR, '{"z": 1, "a": []}', '{"z":  1, "a": []}'),
        (PAIR, '{"z": 1, "a": []}', '{"z": 1, "a": []}\n'),
        (PAIR, '{"z": 1, "a": []}', '{"z": 1, "a": [], "b": 1}'),
        (PAIR | {"additionalProperties": True}, '{"z": 1, "a": [], "b": 1}', '{"z": 1, "a": [], "z": 1}'),
        (WHOLE, "-9007199254740991", "1" * 17),
        (WHOLE | {"format": "uint8"}, "255", "256"),
        ({}, '{"a": [1, null]}', "1"),
        (True, "1", "1 "),
        (record(a={}), '{"a": 1}', "{}"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"format": "date"}, '"0001-12-31"', '"0000-12-31"'),
        ({"format": "date-time"}, '"2024-01-02T03:04:05Z"', '"2024-01-02t03:04:05Z"'),
        ({"format": "time"}, '"03:04:05Z"', '"03:04:05z"'),
        (array(TEXT | {"maxLength": 1.0}, minItems=2.0), '["a", "b"]', '["a"]'),
        (SCHEMAS["inheritance"], '{"kind": "cat", "lives": 9, "owner": {"name": "A"}}', '{"kind": "cat", "lives": 9}'),
        (SCHEMAS["joint property"], '{"p": {"a": true, "b": true}}', '{"p": {"a": true, "b": true}, "q": 1}'),
        (SCHEMAS["tagged union"], '[{"kind": "cat", "lives": 1}, {"kind": "dog", "barks": true}]', '[{"kind": "dog"}]'),
        (SCHEMAS["either property"], '{"b": true}', "{}"),
        (MappingProxyType({"enum": ("é", "b")}), '"é"', '"c"'),
        ('\ufeff{"type": "null"}\r\n', "null", "0"),
    ],
)
def test_what_is_allowed(vocab, schema, good, bad):
    constraint = Constraint.json_schema(schema)
    assert matches(vocab, constraint, good)
    assert not matches(vocab, constraint, bad)


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        (NUMBER, "1" * 16),
        (record(a=NUMBER | {"maximum": 2, "minimum": 0}), '{"a": 1.' + "1" * 16 + "}"),
        ({"const": 1e20}, "1" + "0" * 20),
        (TEXT | {"maxLength": 40}, '"' + "1" * 40 + '"'),
        ({"format": "duration"}, '"P' + "1" * 9 + "D"),
    ],
)
def test_a_model_cannot_run_away_in_digits(vocab, schema, start):
    sampler, logits = constrained(Greedy(), vocab, Constraint.json_schema(schema)), np.zeros(len(vocab), np.float32)
    logits[[*tiny.byte_tokens(b"1."), vocab.eos]] = 3, 1, 2
    tokens = [sampler.sample(logits) for _ in range(60)]
    assert vocab.eos in tokens
    assert vocab.detokenize(tokens, False, False).decode().startswith(start)


def test_a_schema_is_left_as_it_was():
    before = json.dumps(SCHEMAS)
    for name in ("times", "tagged union", "machine ranges"):
        Constraint.json_schema(SCHEMAS[name])
    assert json.dumps(SCHEMAS) == before


def test_a_schema_inside_lark(vocab):
    constraint = Constraint.lark(f'start: "<a>" {lark_json(PAIR)} "</a>"')
    assert matches(vocab, constraint, '<a>{"z": 1, "a": []}</a>')
    assert not matches(vocab, constraint, '<a>{"z": 1}</a>')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ('{"type":\n "string",}', "not valid JSON.* line 2 column 11"),
        ("", "not valid JSON"),
        ('{"maximum": NaN}', "not valid JSON"),
        ('{"const": "\\ud800"}', "not valid JSON"),
        ({"enum": {1}}, "not valid JSON"),
        ("[]", "expected a schema"),
        (None, "expected a schema"),
        (False, "no value fits"),
        (WHOLE | {"minimum": 3, "maximum": 2}, "no value fits.*minimum"),
        (record(a={"type": "strin"}), "#/properties/a: 'type' cannot be 'strin'"),
        (record(a="string"), "#/properties/a: expected a schema"),
        ({"properties": []}, "'properties' cannot be"),
        (record(a=array(WHOLE, uniqueItems=True)), "#/properties/a: 'uniqueItems' cannot be enforced"),
        ({"$defs": {"A": {"not": FLAG}}} | ref("A"), r"#/\$defs/A: 'not' cannot be enforced"),
        *(({key: FLAG}, f"'{key}' cannot") for key in ("if", "contains", "unevaluatedItems")),
        ({"dependentRequired": {"a": ["b"]}}, "'dependentRequired'"),
        ({"x-guidance": {"lenient": True}, "uniqueItems": True}, "'uniqueItems'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        (TEXT | {"format": "isbn"}, "'format' 'isbn'"),
        (array(TEXT | {"pattern": "(?=a)b"}), "#/items: the 'pattern'.*look-around"),
        ({"oneOf": [WHOLE, NUMBER]}, "'oneOf'.*branches 0 and 1"),
        ({"oneOf": [record(False, a=FLAG), record(False, b=FLAG)]}, "'oneOf'"),
        (WHOLE | {"multipleOf": 0}, "'multipleOf' cannot be 0"),
        (TEXT | {"maxLength": -1}, "'maxLength' cannot be -1"),
        ({"pattern": "(^a)*b"}, "the 'pattern' cannot"),
        (record(a={"$ref": "#"}), "no value fits"),
        ({"oneOf": [{"const": "a"}, {"const": "a"}]}, "'oneOf'"),
        (ref("Missing"), "Missing', which does not exist"),
        ({"$ref": "other.json"}, "must point into this schema"),
        ({"$defs": {"A": ref("B"), "B": ref("A")}} | ref("A"), "leads back to itself"),
        (array(FLAG, minItems=10**12), "'minItems'"),
        pytest.param('{"items": ' * 5000 + "{}" + "}" * 5000, "nested more than 100 deep", id="5000 deep"),
        pytest.param({"title": "a" * 2**20}, "of 1048576 allowed", id="long"),
        pytest.param(record(a={"pattern": "a" * 20000}, b={"pattern": "b" * 20000}), "32768 characters", id="patterns"),
        ({"oneOf": [{"enum": [[1], {"a": 2}]}, {"const": {"a": 2.0}}]}, "'oneOf'"),
        ({"anyOf": [{"$ref": "#/anyOf/1"}]}, "does not exist"),
        pytest.param('{"items": ' * 101 + "{}" + "}" * 101, "nested more than 100 deep", id="101 deep"),
    ],
)
def test_refusals_name_the_cause(schema, message):
    for make in (Constraint.json_schema, lark_json):
        with pytest.raises(GrammarError, match=message):
            make(schema)


def test_a_schema_that_takes_too_long_to_read_is_refused(monkeypatch):
    monkeypatch.setattr(schema_nodes, "MAX_SECONDS", -1)
    with pytest.raises(GrammarError, match="too complex"):
        Constraint.json_schema(PAIR | {"title": "One that has not been read before"})


def test_depth_within_the_limit_and_long_chains_of_references_work(vocab):
    assert matches(vocab, Constraint.json_schema('{"items": ' * 98 + "{}" + "}" * 98), "[" * 98 + "1" + "]" * 98)
    chain = {str(at): array(ref(at + 1)) for at in range(3000)} | {"3000": FLAG}
    assert matches(vocab, Constraint.json_schema({"$defs": chain} | ref(0)), "[[[]]]")
