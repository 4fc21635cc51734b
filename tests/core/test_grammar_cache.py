"""A constraint that comes again is not compiled again, and replies that share its lexer do not harm each other."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama.core.grammar import Constraint, cache, guidance
from pyllama.core.grammar.lark_rules import Rules, either
from pyllama.core.grammar.matcher import Matcher
from pyllama.core.grammar.schema import json_rule, read_schema
from tests.support import chats
from tests.support.grammars import generous, takes
from tests.support.schemas import FLAG, TEXT, WHOLE, array, record

VOCAB = chats.vocab()


@pytest.fixture
def jobs(monkeypatch):
    """The grammars that llguidance is given from now on."""
    given, run = [], guidance._on_deep_stack
    monkeypatch.setattr(guidance, "_on_deep_stack", lambda lark, work: given.append(lark) or run(lark, work))
    return given


@pytest.mark.parametrize(
    ("make", "source", "text"),
    [
        (Constraint.lark, 'start: "once"', "once"),
        (Constraint.regex, "on+ce", "once"),
        (Constraint.gbnf, 'root ::= "once"', "once"),
        (Constraint.json_schema, {"const": "once"}, '"once"'),
    ],
)
def test_a_repeated_constraint_costs_llguidance_nothing(jobs, make, source, text):
    assert Matcher(make(source), VOCAB).advance_by_text(text[:2].encode())
    assert jobs
    jobs.clear()
    assert takes(Matcher(make(source), VOCAB), text)
    assert not jobs


def test_roots_and_vocabularies_are_kept_apart():
    source = 'a ::= "a"\nb ::= "b"'
    for vocab in map(chats.vocab, chats.MARKUP_KINDS):
        for root in "ab":
            matcher = Matcher(Constraint.gbnf(source, root), vocab)
            assert len(matcher.allowed()) == len(vocab)
            assert [text for text in "ab" if takes(matcher, text)] == [root]


def test_the_least_recently_used_is_dropped(jobs):
    first, second, *others = [Constraint.regex(f"old{at}") for at in range(guidance.MAX_CACHED + 1)]
    for constraint in (first, second, first, *others):
        Matcher(constraint, VOCAB)
    jobs.clear()
    Matcher(first, VOCAB)
    assert not jobs
    Matcher(second, VOCAB)
    assert jobs


def test_a_vocabulary_is_freed_with_its_grammars():
    vocab = chats.vocab.__wrapped__()
    Matcher(Constraint.regex("a"), vocab)
    gone = weakref.ref(vocab), weakref.ref(cache._CACHES[vocab])
    del vocab
    gc.collect()
    assert [each() for each in gone] == [None, None]


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("masks", [False, True])
def test_a_reply_that_fills_the_lexer_goes_on_and_so_do_the_others(monkeypatch, jobs, has_begun, masks):
    monkeypatch.setattr(guidance, "MAX_LEXER_STATES", 2000)
    schema = TEXT | {"maxLength": 5000 + 2 * has_begun + masks}
    long, other = generous(VOCAB, schema), generous(VOCAB, schema)
    assert other.advance_by_text(b'"b' * has_begun)
    jobs.clear()
    long.allowed()
    for part in [b'"', *[b"a" * 50] * 100]:
        assert long.advance_by_text(part)
        assert not masks or long.allowed().any()
    assert jobs
    assert takes(long, '"')
    assert not takes(long, 'aaaa"')
    assert takes(other, '"b"'[2 * has_begun :])
    assert takes(generous(VOCAB, schema), '"b"')


def test_threads_can_share_a_grammar():
    def reply(at):
        matcher = generous(VOCAB, record(a=TEXT | {"maxLength": 300}, b=WHOLE))
        for token in VOCAB.tokenize(json.dumps({"b": at, "a": "x" * 10 * at}), False, False):
            assert matcher.allowed()[token]
            assert matcher.advance(token)
        return matcher.allows(VOCAB.eos)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(reply, range(16)))


def test_five_hundred_tools_fit_in_a_grammar():
    def arguments(at):
        inner = record(False, **{f"inner_name_{at}_{n}": TEXT for n in range(4)})
        values = [TEXT, FLAG, WHOLE | {"minimum": 1, "maximum": at + 1}, {"enum": ["a", f"b{at}"]}, array(inner)] * 2
        return record(False, **{f"an_argument_{at}_{n}": value for n, value in enumerate(values)})

    rules = Rules()
    calls = [f'"f{at}" {json_rule(rules, read_schema(arguments(at)), generous=True)}' for at in range(500)]
    start = Matcher(Constraint.lark(rules.source(either(calls))), VOCAB)
    assert takes(start, 'f499{"an_argument_499_7": 500, "an_argument_499_0": ""}')
    assert not takes(start, 'f499{"an_argument_499_7": 501}')
