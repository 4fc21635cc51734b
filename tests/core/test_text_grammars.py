"""A string's `x-grammar` is enforced inside JSON's quotes and escapes, and as raw text before a closing tag."""

import json
import random
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from pyllama.common.chat.lark import Lark, without
from pyllama.core.grammar import Constraint
from pyllama.core.grammar.lark_rules import quoted
from pyllama.core.grammar.matcher import Matcher
from pyllama.core.grammar.schema import read_schema
from pyllama.core.grammar.schema_writer import SchemaWriter
from pyllama.errors import GrammarError
from tests.support import chats
from tests.support.grammars import generous, takes
from tests.support.schemas import TEXT, record
from tests.support.walks import walk

VOCAB, BYTES = chats.vocab(), LLTokenizer("byte")
EDITS = r"""
start: "== Begin" LF edit+ "== End" LF?  // lines that run to their end, as in a patch
edit: "== File: " path LF line* -> file
    | "== Remove: " path LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF

%import common.LF
"""
SUMS = r"""
?start: sum
!sum.2: atom (("+" | "<") atom)*
atom: NUMBER | NAME | "(" [sum] ")" | TEXT | "null"i
NAME: "a".."c" ~ 2..3
%import common (NUMBER, WS)
%import common.ESCAPED_STRING -> TEXT
%ignore WS
"""
EDIT = '== Begin\n== File: a b/é.py\n+print("\\n🦙")\t\n+\n-</param\n== Remove: c\n== End'


def string(definition, syntax="lark"):
    return TEXT | {"x-grammar": {"syntax": syntax, "definition": definition}}


def in_tags(schema, end):
    lark, cases = Lark(VOCAB), read_schema(schema)
    writer = SchemaWriter(lark, cases, generous=True)
    [case] = writer.strings(cases.of(cases.root))
    rule = writer.raw_grammar(case)
    start = f"{rule} {lark.exact(end)}" if rule else lark.exact(end, without([quoted(end.strip())], case.text()))
    return Matcher(Constraint.lark(lark.source(start)), VOCAB)


CASES = [
    (string(EDITS), [EDIT, EDIT + "\n"], [EDIT + "\n\n", EDIT.replace("+\n", "\n"), "== Begin\n== End", EDIT[:-1]]),
    (string(SUMS), ["1", ' ( ab +\n"\\"é" )<NULL\n', "((()))+1.5e3"], ["", "(1", "a", "a b", "1+", '"\\"']),
    (string(r"^\d{2}/(?i:é|x)\n?$", "regex"), ["12/x", "12/X\n", "12/é"], ["1/x", "12/xx", " 12/x"]),
    (string('start: "a"*') | {"minLength": 1, "maxLength": 2}, ["a", "aa"], ["", "aaa"]),
    (string('start: /[ab]+/ "b"') | {"pattern": "^a"}, ["ab", "abb"], ["bb", "a"]),
    (string(r'start: "\x41\u00e9\\\"\d" /./s'), ['Aé\\"\\d\n'], ['Aé\\"d\n']),
    (string('start: | "[" start "]" "x"{0}'), ["", "[[]]"], ["[", "[]x"]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_inside_a_json_string(schema, good, bad, ensure_ascii):
    for start in (generous(VOCAB, record(x=schema)), Matcher(Constraint.json_schema(record(x=schema)), VOCAB)):
        assert [text for text in good + bad if takes(start, json.dumps({"x": text}, ensure_ascii=ensure_ascii))] == good


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
@pytest.mark.parametrize("end", ["\n</parameter>", "</value>", "<|im_start|>"])
def test_as_raw_text_before_a_closing_tag(schema, good, bad, end):
    def is_taken(text):
        matcher = start.copy()
        return all(map(matcher.advance, [*VOCAB.tokenize(text + end, False, True), VOCAB.eos]))

    start = in_tags(schema, end)
    assert list(filter(is_taken, good + bad)) == good


def is_in(definition, text):
    """To llguidance's own reading of Lark."""
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_lark(definition), log_level=0)
    return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()


def test_whatever_a_model_writes_in_json_is_in_the_grammar():
    start, rng = generous(VOCAB, string(EDITS)), random.Random(0)
    walks = [walk(VOCAB, start, rng, [r"\n", r"\n== End"], [r"\n== End", "== End"]) for _ in range(10)]
    texts = [json.loads(VOCAB.detokenize(tokens, False, False)) for tokens in walks if tokens]
    assert len(texts) > 5
    assert all(is_in(EDITS, text) for text in texts)


def test_any_grammar_is_refused_or_means_what_it_does_to_llguidance():
    rng, kept = random.Random(0), 0
    pieces = [
        '"a"',
        '"a"',
        r'"\n"',
        r"/[\\a]/",
        "b",
        "start",
        "(",
        ")",
        "[",
        "]",
        "|",
        "*",
        "?",
        "+",
        "~2",
        "{1,2}",
        ":",
    ]
    samples = ["".join(letters) for size in range(4) for letters in product("a\n\\", repeat=size)]
    for _ in range(500):
        definition = "start: {}\nb: {}".format(*(" ".join(rng.choices(pieces, k=rng.randint(0, n))) for n in (5, 1)))
        try:
            start = generous(VOCAB, string(definition))
        except GrammarError:
            continue
        if not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(definition)):
            kept += 1
            assert [t for t in samples if takes(start, json.dumps(t)) != is_in(definition, t)] == [], definition
    assert kept > 40


def test_a_grammar_that_doubles_at_each_rule_is_not_written_out():
    definition = "start: r0\n" + "".join(f'r{at}: r{at + 1} r{at + 1} | "a"\n' for at in range(40)) + 'r40: "b"'
    assert takes(generous(VOCAB, string(definition)), '"aaa"')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (string("start: other"), "other is not defined"),
        (string('a: "a"'), "start is not defined"),
        (string('start: "a"\nstart: "b"'), "line 2, start is defined twice"),
        (string('start: "a" start'), "no text completes start"),
        (string('start: ("a"'), "not closed"),
        (string("start: <[1]>"), "is not supported"),
        (string("start: A\n%import common.A"), "common.A does not exist"),
        (string("start: /(?=a)a/"), "line 1"),
        (string(r"\bword", "regex"), ""),
        (string("[z-a]", "regex"), "range"),
        (string("a" * 40_000, "regex"), "too large"),
        (string("a", "ebnf"), "'lark' or 'regex'"),
        (TEXT | {"x-grammar": "a"}, "'definition'"),
    ],
)
def test_a_grammar_that_cannot_be_used_is_refused_or_left_out(schema, cause):
    with pytest.raises(GrammarError, match=f"#/properties/x: the 'x-grammar' cannot be enforced: .*{cause}"):
        generous(VOCAB, record(x=schema))
    start = generous(VOCAB, record(x=schema), lenient=True)
    assert takes(start, '{"x": "anything"}')
    assert not takes(start, '{"x": 1}')


def test_a_length_cannot_be_enforced_beside_a_recursive_grammar():
    with pytest.raises(GrammarError, match="beside a recursive 'x-grammar'"):
        generous(VOCAB, string(SUMS) | {"maxLength": 5})
