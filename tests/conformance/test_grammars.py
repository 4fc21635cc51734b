"""The tokens that a grammar allows, against llama.cpp's sampler, along random walks."""

import os
import random
from pathlib import Path

import pytest

from pyllama.core.grammar import Constraint
from pyllama.errors import GrammarError
from tests.conformance.grammar_oracle import llama_cpp_walks
from tests.support import engine
from tests.support.grammars import GRAMMARS, differences, lazy_walks, vocab_of, walks_of

ATOMS = ['"a"', '"the"', '" "', '"é"', '"AA"', "[a-e]", "[^a-z]", "[α-ω1]", ".", '("on" | "one" |)', "x", "y", "z"]
OPERATORS = ["", "", "", "*", "+", "?", "{2}", "{0,3}", "{2,}", "{1,5}"]


def check(path, walks, steps):
    vocab, results = vocab_of(path), llama_cpp_walks(path, walks, steps)
    for walk, result in zip(walks, results, strict=True):
        assert differences(vocab, walk, result) == [], walk


@pytest.fixture(scope="module", params=["SmolLM2", "llama-spm"])
def path(request):
    if request.param == "SmolLM2":
        return request.getfixturevalue("smol_path")
    return engine.public_data(f"vocab/ggml-vocab-{request.param}.gguf")


def test_the_grammars_that_come_with_llama_cpp(path):
    if not os.environ.get("LLAMA_CPP_SOURCE"):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source tree")
    files = sorted(Path(os.environ["LLAMA_CPP_SOURCE"], "grammars").glob("*.gbnf"))
    assert files
    check(path, walks_of([file.read_text(encoding="utf-8") for file in files], 3), 30)


def test_every_part_of_the_syntax(path):
    check(path, walks_of([text for text in GRAMMARS.values() if "<" not in text], 2), 16)


def test_token_references_and_triggers(smol_path):
    check(smol_path, walks_of([text for text in GRAMMARS.values() if "<" in text], 4), 12)
    check(smol_path, lazy_walks(vocab_of(smol_path)), 4)


def random_grammar(rng):
    """Each rule starts with a character, since llama.cpp refuses left recursion or hangs on it."""

    def sequence(depth):
        first = rng.choice(ATOMS[:9])
        rest = [f"({choice(depth - 1)})" if depth and rng.random() < 0.4 else None for _ in range(rng.randrange(3))]
        rest = [(group or rng.choice(ATOMS[:9] + ATOMS[10:])) + rng.choice(OPERATORS) for group in rest]
        return " ".join([first + rng.choice(["", "", "+", "{1,2}"]), *rest, ATOMS[9] * (rng.random() < 0.1)])

    def choice(depth):
        return " | ".join(sequence(depth) for _ in range(rng.randint(1, 2)))

    return f"root ::= {choice(2)}\nx ::= {choice(1)} | [b]\ny ::= [a-d]+ [ ]?\nz ::= [0-9] z?"


def test_random_grammars(tiny_path):
    rng = random.Random(1)
    check(tiny_path, walks_of([random_grammar(rng) for _ in range(400)], 1), 12)


def test_damaged_grammars_are_refused_alike(tiny_path):
    """Each starts with a rule that is whole, and none recurses, so that only the parsers are compared."""
    rng, texts = random.Random(2), []
    names = ("counts", "escapes", "layout", "empty", "wide", "anything", "counted words")
    for source in [
        GRAMMARS[name].replace("root", "other").replace(")+", ")").replace("2 , }", "2 , 3 }") for name in names
    ] * 200:
        at = rng.randrange(len(source))
        texts.append('root ::= "a"\n' + source[:at] + rng.choice(["", *'"[]()|\\\n{},#^_.q']) + source[at + 1 :])
    texts = [text for text in texts if "{3,0}" not in text]  # llama.cpp fills the memory on a falling range
    results = llama_cpp_walks(tiny_path, walks_of(texts, 1), 0)
    assert 200 < results.count(None) < len(texts) - 200
    for text, result in zip(texts, results, strict=True):
        try:
            Constraint.gbnf(text)
        except GrammarError:
            assert result is None, text
        else:
            assert result is not None or "\\-" in text, text  # later builds have that escape
