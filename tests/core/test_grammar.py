import gc
import json
import math
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pyllama.core.grammar import Constraint, GrammarSampler, constrained
from pyllama.core.grammar.alphabet import Alphabet
from pyllama.core.sampling.base import Chain, Sampler
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.choosers import Dist, Greedy, MirostatV2
from pyllama.core.sampling.filters import TopK
from pyllama.core.sampling.reweighting import Penalties
from pyllama.errors import ArgumentError, GrammarError
from pyllama.ggml import GgufFile
from tests.support import engine, tiny
from tests.support.grammars import allowed, differences, matches, vocab_of
from tests.support.schemas import FLAG, record

RECORDED = json.loads((Path(__file__).parents[1] / "recorded" / "grammars.json").read_text(encoding="utf-8"))
A, B, C, X = tiny.byte_tokens(b"abcx")


@pytest.fixture(scope="module")
def vocab(tiny_path):
    return vocab_of(tiny_path)


def logits_of(vocab, chosen):
    logits = np.full(len(vocab), -30, np.float32)
    logits[list(chosen)] = list(chosen.values())
    return logits


def tokens_allowed(sampler, vocab):
    return set(np.flatnonzero(allowed(sampler, vocab)).tolist())


@pytest.mark.parametrize(("walk", "result"), RECORDED, ids=range(len(RECORDED)))
def test_allows_the_tokens_that_llama_cpp_does(vocab, walk, result):
    assert differences(vocab, walk, result) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rule named 'root'"),
        ('start ::= "a"', "no rule named 'root'"),
        ('root ::= "a" b', "line 1, column 14: the rule 'b' is not defined"),
        ('# one\r\nroot ::= "a', 'line 2, column 10: this " is never closed'),
        ("root ::= [a-", r"column 10: this \[ is never closed"),
        ('root ::= ("a"\n', r"'\)' to close the '\(' at line 1, column 10"),
        ('root ::= "a")', "column 13: expected the end of the line"),
        ('root ::= "a"\n  | "b"', "line 2, column 3: expected a rule's name"),
        ('my_rule ::= "a"', "cannot hold '_'"),
        (r"root ::= [\d]", r"column 11: the escape \\d is unknown"),
        (r'root ::= "\u12"', "too few hexadecimal digits"),
        ('root ::= ""*', "nothing here to repeat"),
        ('root ::= "a"{3,2}', "column 16: a count here must be from 3 to 100000"),
        ('root ::= "a"{,2}', "expected a count"),
        pytest.param('root ::= "a"{' + "9" * 5000 + "}", "must be from 0 to 100000", id="huge count"),
        pytest.param("root ::= " + "()" * 31000, "more than 30000 rules", id="large"),
        pytest.param("root ::= " + "(" * 31000, "more than 30000 brackets", id="deep"),
        pytest.param("#" * (2**20 + 1), "1048577 characters, of 1048576", id="long"),
        ("root ::= <[1>", r"expected '\]>'"),
        ("root ::= <think", "never closed"),
        ('root ::= "\ud800"', "lone surrogate"),
    ],
)
def test_bad_gbnf_is_refused_with_its_place(text, message):
    with pytest.raises(GrammarError, match=message):
        Constraint.gbnf(text)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= root "x" | "y"', "yxx", "xy"),
        ('root ::= (" "*)* "y"', "  y", " "),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "a", "aa"),
        ("root ::= " + '("a"' * 5000 + ")" * 5000, "a" * 5000, "a"),
        ('root ::= "a"' + "*" * 5000, "aaa", "b"),
        ("root ::= 0\n" + "".join(f"{at} ::= {at + 1}\n" for at in range(5000)) + "5000 ::= .", "a", "ab"),
        ('root ::= "a"{3,100000}', "aaa", "aa"),
        ('root ::= ((("a"?){1000}){1000}){1000}', "aaa", "b"),
        ('root ::= ("a"? "b"?){0,100000}', "abba" * 20, "c"),
        ('root ::= "(" root ")" | ([a-z]+ " "?)+ .* .* "."', "(" + "a" * 2000 + ".)", "(a."),
        ('root ::= ("a"{2}){1,2} ("b"{1,2}){2} ("c"+){0}', "aaaabbb", "aaabb"),
        ('root ::= "(" root ")" | "x"', "(" * 2000 + "x" + ")" * 2000, "(x"),
        ('\ufeffroot ::= "a"\r\n', "a", "b"),
        (
            "root ::= 0{3,9}\n" + "".join(f"{at} ::= {at + 1} | {at + 1}\n" for at in range(99)) + "99 ::= [a]?",
            "a",
            "b",
        ),
        ("root ::= <[68-70,75]>+", "ABCH", "D"),
        ('root ::= !<[1]>* "END" [0-9]', "EEND END7", "END"),
    ],
    ids=lambda value: value[:40],
)
def test_hard_grammars_neither_hang_nor_crash(vocab, grammar, good, bad):
    constraint = Constraint.gbnf(grammar)
    assert matches(vocab, constraint, good)
    assert not matches(vocab, constraint, bad)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("root ::= <think>", "'<think>', which is not one token"),
        ("root ::= <[9999]>", "token 9999, but ids run from 0 to 276"),
        pytest.param("root ::= " + "".join(f"<[{at}]>" for at in range(257)), "257 token references", id="references"),
        pytest.param("a ::= " + "[a]* " * 100 + "\nroot ::= " + "a " * 999, "written out", id="loops"),
        ("root ::= root", "dead end"),
        (r"root ::= [^\x00-\U0010FFFF]", "dead end"),
    ],
)
def test_grammars_that_a_model_cannot_follow_are_refused(vocab, grammar, message):
    with pytest.raises(GrammarError, match=message):
        allowed(GrammarSampler(vocab, Constraint.gbnf(grammar)), vocab)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"\d{2}/\w+", "12/a_", "1٢/a"), ("^(yes|no)$", "no", "no\n"), ("", "", "a"), ("(?i)é\n.", "É\n🦙", "é\n\n")],
)
def test_regular_expressions_match_the_whole_output(vocab, pattern, good, bad):
    assert matches(vocab, Constraint.regex(pattern), good)
    assert not matches(vocab, Constraint.regex(pattern), bad)


@pytest.mark.parametrize(
    ("make", "text", "message"),
    [
        (Constraint.regex, "ab(c", "unclosed group, at character 3"),
        (Constraint.regex, r"(a)\1", "backreferences"),
        (Constraint.regex, "a\\", "regular expression is invalid"),
        (Constraint.regex, "(" * 2000 + ")" * 2000, "regular expression is invalid"),
        pytest.param(Constraint.lark, "start: " + '("a")' * 100_000, "too large", id="large"),
        (Constraint.regex, r"\pL" * 11000, "33000 characters, of 32768"),
        (lambda text: Constraint.regex("a").lazy([text]), "[" * 4097, "4097 characters, of 4096"),
        (lambda text: Constraint.regex("a").lazy([text]), f"({'a' * 1017}){{2000}}", "more than 1023"),
        (Constraint.regex, "a?" * 2049, "2049 groups and repeats"),
        (Constraint.regex, b"a", "must be a str"),
        (Constraint.lark, "start: a\na: other", 'line 2, column 4: unknown name: "other"'),
        (lambda text: Constraint.regex("a").lazy([text]), "a(", "trigger pattern 'a\\(' is invalid"),
        (lambda text: Constraint.regex("a").lazy([text]), "(?u)a", "trigger pattern .* is invalid"),
        (Constraint.regex("a").lazy, "abc", "must be a list"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_other_bad_constraints_are_refused(make, text, message):
    with pytest.raises(GrammarError, match=message):
        make(text)


@pytest.mark.parametrize("constraint", [Constraint.gbnf('root ::= "a"'), Constraint.regex("a")])
def test_ends_with_every_ending_and_nothing_else(vocab, constraint):
    sampler = GrammarSampler(vocab, constraint)
    assert tokens_allowed(sampler, vocab) == {A}
    with pytest.raises(GrammarError, match=f"does not allow token {B}, 'b'"):
        sampler.accept(B)
    for token in (A, vocab.eos):
        sampler.accept(token)
        assert tokens_allowed(sampler, vocab) == vocab.roles.eog == {0, 2}
        assert [token for token in range(len(vocab)) if sampler.allows(token)] == [0, 2]


def test_control_tokens_must_be_named_and_user_defined_ones_are_text(tiny_path, vocab, tmp_path):
    types = GgufFile(tiny_path).metadata["tokenizer.ggml.token_type"].copy()
    types[1] = 4
    changed = vocab_of(engine.rewrite(tiny_path, tmp_path / "user.gguf", {"tokenizer.ggml.token_type": types}))
    for constraint in (Constraint.gbnf('root ::= "<|im_start|>"'), Constraint.regex("(?s).+")):
        assert not tokens_allowed(GrammarSampler(vocab, constraint), vocab) & {0, 1, 2}
        assert tokens_allowed(GrammarSampler(changed, constraint), changed) & {0, 1, 2} == {1}
    for constraint in (Constraint.gbnf("root ::= <|im_start|> <[2]>"), Constraint.lark("start: <|im_start|> <[2]>")):
        sampler = constrained(Dist(0), vocab, constraint)
        assert [sampler.sample(logits_of(vocab, {A: 1})) for _ in range(2)] == [1, 2]


def test_the_mask_agrees_with_the_test_of_one_token(vocab):
    sampler = GrammarSampler(vocab, Constraint.json_schema(record(the=FLAG, one={"type": "string"})))
    for token in tiny.byte_tokens('{"the": true, "one": "é"}'.encode()):
        assert tokens_allowed(sampler, vocab) == set(filter(sampler.allows, range(len(vocab))))
        sampler.accept(token)


def test_an_allowed_pick_is_the_chains_own_and_needs_no_mask(vocab, monkeypatch):
    def chain():
        return Chain(Penalties(8, 1.5, 0, 0), TopK(3), Dist(7))

    sampler, plain = constrained(chain(), vocab, Constraint.regex("[a-c]*")), chain()
    monkeypatch.setattr(sampler.grammar, "allowed", None)
    logits = logits_of(vocab, {A: 2, B: 2, C: 1})
    assert [sampler.sample(logits) for _ in range(50)] == [plain.sample(logits) for _ in range(50)]
    assert sampler.seed == 7


def test_picking_again_keeps_the_probabilities_of_the_allowed_tokens(vocab):
    sampler = constrained(Dist(1), vocab, Constraint.regex("[ac]*"))
    logits = logits_of(vocab, {A: math.log(0.1), B: math.log(0.6), C: math.log(0.3)})
    counts = Counter(sampler.sample(logits) for _ in range(2000))
    assert counts.keys() == {A, C}
    assert abs(counts[A] / 2000 - 0.25) < 0.03


def test_picking_again_starts_from_the_callers_candidates(vocab):
    candidates = Candidates(np.array([X, A, C], np.int32), np.array([3, 1, 2], np.float32), np.zeros(3, np.float32))
    constrained(Chain(TopK(1), Greedy()), vocab, Constraint.regex("[a-c]")).apply(candidates)
    assert candidates.id[candidates.selected] == C


def test_mirostat_learns_nothing_from_a_failed_pick(vocab):
    constraint, logits = Constraint.regex("[a-z]*"), np.random.RandomState(0).randn(len(vocab)).astype(np.float32)
    sampler = constrained(Chain(MirostatV2(3, 3, 0.5)), vocab, constraint)
    masked = Chain(GrammarSampler(vocab, constraint), MirostatV2(3, 3, 0.5))
    assert [sampler.sample(logits) for _ in range(40)] == [masked.sample(logits) for _ in range(40)]


def test_a_callers_own_sampler_runs_once_on_every_token(vocab):
    class Watcher(Sampler):
        name, sizes = "watcher", []

        def apply(self, candidates):
            self.sizes.append(candidates.size)

    assert constrained(Chain(Watcher(), Greedy()), vocab, Constraint.regex("a")).sample(logits_of(vocab, {X: 1})) == A
    assert Watcher.sizes == [len(vocab)]


def test_clones_go_their_own_way_and_reset_starts_again(vocab):
    sampler = constrained(Chain(Greedy()), vocab, Constraint.regex("ab|xabc").lazy(["xab"]))
    logits = logits_of(vocab, {X: 1})
    sampler.accept(X)
    sampler.accept(A)
    twin = sampler.clone()
    sampler.accept(B)
    assert (sampler.clone().sample(logits), twin.sample(logits), sampler.sample(logits)) == (C, X, C)
    sampler.reset()
    assert sampler.sample(logits) == X


def test_a_token_may_not_run_past_its_trigger_into_what_is_not_allowed(vocab):
    (one,), (on,) = (vocab.tokenize(text, False, False) for text in ("one", "on"))
    sampler = constrained(Greedy(), vocab, Constraint.regex("on[0-9]").lazy(["on"]))
    assert sampler.sample(logits_of(vocab, {one: 2, on: 1})) == on
    with pytest.raises(GrammarError, match="does not allow 'one', which triggered it"):
        constrained(Greedy(), vocab, Constraint.regex("x").lazy(["on"])).sample(logits_of(vocab, {one: 2}))
    with pytest.raises(ArgumentError, match="no token 9999"):
        GrammarSampler(vocab, Constraint.regex("x").lazy(tokens=[9999]))


@pytest.mark.parametrize(
    ("constraint", "forced"),
    [
        (Constraint.gbnf('root ::= "one two the"'), "one two the"),
        (Constraint.regex("one two t(he|wo)"), "one two"),
        (Constraint.regex("one|two"), ""),
        (Constraint.gbnf('root ::= "x" root'), "x" * 63),
        (Constraint.lark('start: <|im_start|> "a"'), "<|im_start|>"),
        (Constraint.lark('start: "one two" ("x" | <|im_start|>)'), "one"),
        (Constraint.regex("one two").lazy(["one"]), ""),
    ],
)
def test_forced_tokens(vocab, constraint, forced):
    sampler = constrained(Greedy(), vocab, constraint)
    before = tokens_allowed(sampler.grammar, vocab)
    assert sampler.forced_tokens() == vocab.tokenize(forced, False, True)
    assert tokens_allowed(sampler.grammar, vocab) == before


@pytest.mark.parametrize("name", ["llama-spm", "bert-bge"])
def test_other_kinds_of_vocabulary(name):
    vocab = vocab_of(engine.public_data(f"vocab/ggml-vocab-{name}.gguf"))
    sampler, tokens = constrained(Dist(0), vocab, Constraint.regex(" hello world")), []
    assert sampler.forced_tokens() == vocab.tokenize("hello world", False, False)
    while sampler.forced_tokens() or not tokens:
        tokens.append(sampler.sample(np.zeros(len(vocab), np.float32)))
    assert b" hello world".startswith(b"".join(vocab.piece(token, False) for token in tokens))


def test_the_tokenizer_is_built_once_and_goes_with_its_vocabulary(tiny_path):
    vocab = vocab_of(tiny_path)
    GrammarSampler(vocab, Constraint.regex("a"))
    assert Alphabet.of(vocab).tokenizer is Alphabet.of(vocab).tokenizer
    alphabet = weakref.ref(Alphabet.of(vocab))
    del vocab
    gc.collect()
    assert alphabet() is None


def test_importing_the_package_leaves_llguidance_alone():
    code = "import sys, include_api, pyllama.core.grammar; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
