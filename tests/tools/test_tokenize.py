"""The expected tokens and layout are those of llama.cpp build 9222."""

import pytest

from tests.support import commands, corpus, engine, probes, tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return corpus.model(tmp_path_factory.mktemp("model"))


def tokenize(*arguments, **options):
    return commands.output_here("llama-tokenize", *arguments, **options)


def test_each_token_is_printed_with_its_bytes(model):
    done = commands.run("llama-tokenize", "-m", model, "-p", r"one\ttwo é<|im_end|>", "--show-count")
    assert done.stdout == (
        b"     0 -> '<|endoftext|>'\n   267 -> 'one'\n    12 -> '\t'\n   119 -> 't'\n   268 -> 'wo'\n    35 -> ' '\n"
        b"   198 -> '\xc3'\n   172 -> '\xa9'\n     2 -> '<|im_end|>'\nTotal number of tokens: 9\n"
    )


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ([], [81, 197, 82, 26411, 10813, 116, 243, 2, 198]),
        (["--no-escape"], [81, 76, 27338, 26411, 10813, 116, 243, 2, 198]),
        (["--no-parse-special"], [81, 197, 82, 26411, 10813, 116, 243, 44, 108, 306, 79, 486, 108, 46, 198]),
    ],
)
def test_a_file_and_standard_input_keep_their_last_line_end(smol_path, tmp_path, flags, ids):
    text = "a\\tb é🦙<|im_end|>\n"
    (tmp_path / "text").write_bytes(text.encode("utf-16"))
    assert tokenize("-hf", probes.SMOL, "-f", tmp_path / "text", "--ids", *flags) == f"{ids}\n"
    assert tokenize("-m", smol_path, "--stdin", "--ids", *flags, stdin=text.encode("utf-8-sig")) == f"{ids}\n"


def test_bos_can_be_left_out(model):
    assert tokenize("-m", model, "-p", "", "--ids") == "[0]\n"
    assert tokenize("-m", model, "-p", "", "--ids", "--no-bos", "--show-count") == "[]\nTotal number of tokens: 0\n"


def test_only_the_vocabulary_is_needed_and_warnings_can_be_silenced(model, tmp_path):
    keys = {"general.architecture": "unheard-of", "tokenizer.ggml.pre": None}
    path = engine.rewrite(model, tmp_path / "odd.gguf", keys, {"token_embd.weight": None})
    arguments = ("llama-tokenize", "-m", path, "-p", "x", "--ids", "--no-bos")
    loud, quiet = commands.run(*arguments), commands.run(*arguments, "--log-disable")
    assert loud.stdout.decode() == quiet.stdout.decode() == f"{tiny.byte_tokens(b'x')}\n"
    assert b"pre-tokenizer" in loud.stderr
    assert quiet.stderr == b""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "exactly one of"),
        (["-p", "a", "--stdin"], "exactly one of"),
        (["-f", "missing.txt"], "cannot read missing.txt"),
        (["--stdin"], "see --no-escape"),
    ],
)
def test_bad_input_is_refused(model, arguments, cause):
    assert cause in commands.refusal_here("llama-tokenize", "-m", model, *arguments, stdin=rb"\xff")
