"""Random constraints mean what Python's `re` and `jsonschema` say, and damaged ones are refused or can be followed."""

import json
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.core.grammar import Constraint, GrammarSampler
from pyllama.errors import GrammarError
from tests.support import tiny
from tests.support.fuzzing import accepts, count, refusable
from tests.support.grammars import GRAMMARS, allowed, matches, vocab_of


@pytest.fixture(scope="module")
def vocab(tiny_path):
    return vocab_of(tiny_path)


def compound(inner):
    repeats = st.sampled_from(["*", "+", "?", "{2}", "{0,3}", "{2,}", "{0}", "{3,4}"])
    return st.one_of(
        st.builds(lambda a, b: (f"{a[0]} {b[0]}", a[1] + b[1]), inner, inner),
        st.builds(lambda a, b: (f"({a[0]} | {b[0]})", f"({a[1]}|{b[1]})"), inner, inner),
        st.builds(lambda a, times: (f"({a[0]}){times}", f"({a[1]}){times}"), inner, repeats),
    )


# One language, in GBNF and as a regular expression.
ATOMS = [('"a"', "a"), ('"ab"', "ab"), ("[aé]", "[aé]"), ("[^a]", "[^a]"), (".", "."), ('""', ""), ("bs", "(b+)")]
LANGUAGES = st.recursive(st.sampled_from(ATOMS), compound, max_leaves=4).filter(lambda pair: pair[1].count(")") < 7)


@settings(max_examples=30)
@given(LANGUAGES, st.lists(st.text("abé", max_size=5), min_size=3, max_size=6))
def test_gbnf_and_regular_expressions_match_what_re_does(vocab, language, texts):
    gbnf, pattern = language
    for constraint in (Constraint.gbnf(f'root ::= {gbnf}\nbs ::= "b"+'), Constraint.regex(pattern)):
        assert [matches(vocab, constraint, text) for text in texts] == [bool(re.fullmatch(pattern, t)) for t in texts]


@st.composite
def edited(draw, texts, pieces):
    text = draw(st.sampled_from(texts))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(pieces) | st.text(max_size=1)) + text[at + draw(st.integers(0, 2)) :]
    return text


def walk(vocab, constraint, rng, steps):
    """The text, if it comes to an end. Each token that the mask allows must be accepted."""
    sampler, text = GrammarSampler(vocab, constraint), b""
    closers = tiny.byte_tokens(b'"]},')
    sampler.forced_tokens()
    for _ in range(steps):
        mask = allowed(sampler, vocab)
        if mask[vocab.eos]:
            return text
        token = rng.choice(rng.choice([[t for t in closers if mask[t]], []]) or np.flatnonzero(mask).tolist())
        assert sampler.allows(token)
        sampler.accept(token)
        text += vocab.piece(token, False)
    return None


SHARED_PIECES = [*"()[]{}|*+?.^-\\\n\r\0 0", "", "{0}", "{3,40}", "{999}", r"\x00", r"\U0010FFFF", r"\uD800", "\ufeff"]
GBNF_PIECES = [*SHARED_PIECES, *'"<>!#', " root ", "::=", " <[5-9]> ", " !<[2]> ", " <[0]> ", r"\UFFFFFFFF", "[^]"]
TERMS = r"""
    "a" "é" "" [a-z] [^a] [z-a] [^\x00-\U0010FFFF] "\uD800" "\x00" . root x | () ("a"|)
    <[1]> <[0-70]> !<[70]> !<|im_end|>
    "b"* x+ root? .{0} x{3,40} root{2,} (x"c"?){999} (<[70]>|"C")*
"""
BODIES = st.lists(st.sampled_from(TERMS.split()), min_size=1, max_size=4).map(" ".join)
PATTERNS = [r"\d{2}/\w+", "^(yes|no)$", r"(?i)é[^\s\]]*?", r"(?P<a>\p{Greek}|[a-f&&[^c]]){1,3}\.", "(?x) a # b"]


@accepts(0.05)
@settings(max_examples=80)
@given(
    edited(list(GRAMMARS.values()), GBNF_PIECES) | st.builds("root ::= {}\nx ::= {}".format, BODIES, BODIES),
    st.randoms(use_true_random=True),
)
def test_any_gbnf_is_refused_or_can_be_followed(vocab, text, rng):
    with refusable(GrammarError):
        walk(vocab, Constraint.gbnf(text), rng, 6)


@accepts(0.1)
@settings(max_examples=80)
@given(
    edited(PATTERNS, [*SHARED_PIECES, "/", "$", r"\b", "(?-u)", "(?=", r"\1", "(?R)", "\ud800"]),
    st.randoms(use_true_random=True),
)
def test_damaged_patterns_are_refused_or_can_be_followed(vocab, pattern, rng):
    with refusable(GrammarError):
        walk(vocab, Constraint.regex(pattern), rng, 6)
    with refusable(GrammarError, "triggers"):
        sampler = GrammarSampler(vocab, Constraint.regex("(?s).*").lazy([pattern]))
        for token in tiny.byte_tokens(b"12/a yes"):
            sampler.accept(token)


def test_a_trigger_that_recurses_for_ever_is_refused(vocab):
    sampler = GrammarSampler(vocab, Constraint.regex("a").lazy(["(?R)a"]))
    with pytest.raises(GrammarError, match="takes too long to match"):
        sampler.accept(tiny.byte_tokens(b"a")[0])


KEYWORDS = """
    type enum const required format pattern multipleOf minimum maximum exclusiveMinimum exclusiveMaximum minLength
    maxLength minItems maxItems minProperties maxProperties properties patternProperties additionalProperties
    propertyNames items prefixItems additionalItems uniqueItems allOf anyOf oneOf not $ref $defs a
"""
VALUES = [
    None,
    True,
    False,
    -1,
    0,
    1,
    3,
    0.5,
    1e300,
    2**64,
    "",
    "a",
    "(",
    "#",
    "#/$defs/a",
    "#/anyOf/0",
    "date",
    "int8",
]
VALUES += ["object", "array", "string", "integer", "number"]


def objects(values):
    return st.dictionaries(st.sampled_from(KEYWORDS.split()), values, max_size=3)


ANYTHING = st.recursive(
    st.sampled_from(VALUES), lambda inner: objects(inner) | st.lists(inner, max_size=2), max_leaves=6
)
# Few of those give a keyword the type that it takes.
BOUNDS = [keyword for keyword in KEYWORDS.split() if re.search("^m|Minimum|Maximum", keyword)]
WELL_TYPED = st.dictionaries(st.sampled_from(BOUNDS), st.sampled_from([0, 1, 3]), min_size=1, max_size=3)


@accepts(0.1)
@settings(max_examples=160)
@given(
    objects(ANYTHING) | WELL_TYPED,
    st.sampled_from([{}, *({"type": name} for name in VALUES[-5:])]),
    st.randoms(use_true_random=True),
)
def test_any_json_is_refused_as_a_schema_or_kept_to(vocab, keywords, typed, rng):
    schema, text = typed | keywords, None
    with refusable(GrammarError):
        text = walk(vocab, Constraint.json_schema(schema), rng, 12)
    is_valid = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(schema)
    count(is_checked := is_valid and text is not None, "finished texts")
    if is_checked:
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))
