"""The expected figures and layouts are those of llama.cpp build 9222, on the same files."""

import os
import re
import struct
import subprocess

import numpy as np
import pytest

from tests.support import commands, corpus, engine, tiny

NUMBER = re.compile(r" *-?\d+\.\d+")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perplexity")
    for name in ("llama", "llama-linear", "gpt2"):
        corpus.model(folder, name)
    corpus.write_text(folder)
    return folder


@pytest.fixture(scope="module")
def usual(folder):
    return ("-m", folder / "llama.gguf", "-f", folder / "text.txt", "-c", 64)


@pytest.fixture(scope="module")
def base(folder, usual):
    perplexity(*usual, "--chunks", 4, "--save-all-logits", folder / "base.kld")
    return folder / "base.kld"


def perplexity(*arguments):
    return commands.output_here("llama-perplexity", *arguments)


def refusal(*arguments):
    return commands.refusal_here("llama-perplexity", *arguments)


def assert_same_report(report, expected, rtol=3e-4, atol=0):
    """The same words, and close numbers in fields of the same width."""
    layouts = [NUMBER.sub(lambda match: "#" * len(match[0]), text) for text in (report, expected)]
    assert layouts[0] == layouts[1]
    np.testing.assert_allclose(*(np.array(NUMBER.findall(text), float) for text in (report, expected)), rtol, atol)


def test_a_real_model_is_within_half_a_percent_of_llama_cpp(smol_path):
    text = engine.public_data("wikitext-2-test-head.txt")
    report = perplexity("-m", smol_path, "-f", text, "--chunks", 8)
    assert float(re.search(r"Final estimate: PPL = (\S+) \+/- ", report)[1]) == pytest.approx(16.774, rel=0.005)


def test_the_running_figures_and_the_estimate_whatever_the_batch(usual):
    report = perplexity(*usual, "--chunks", 4)
    expected = "[1]576.5554,[2]546.8590,[3]538.7628,[4]519.1584,\nFinal estimate: PPL = 519.1584 +/- 43.43198\n"
    assert_same_report(report, expected)
    assert perplexity(*usual, "--chunks", 4, "-b", 21, "-ub", 5, "-t", 1) == report


def test_the_table_for_chunks_of_odd_size(usual):
    assert_same_report(
        perplexity(*usual, "-c", 301, "--ppl-output-type", 1, "--chunks", 99),
        "       0  400.6197  5.993013  0.078558\n     301  390.2586  5.966809  0.056055\n"
        "\nFinal estimate: PPL = 390.2586 +/- 21.87599\n",
    )


def test_a_sliding_window(usual):
    table, final = perplexity(*usual, "--ppl-stride", 200, "--ppl-output-type", 1, "--chunks", -1).split("\n\n")
    assert_same_report(table, "       0  439.2246\n     200  405.0845\n     400  406.7066")
    assert final.startswith(f"Final estimate: PPL = {table.split()[-1]} +/- ")


def test_the_text_may_be_utf16_or_an_argument(folder, usual, tmp_path):
    (tmp_path / "wide.txt").write_bytes(corpus.TEXT.encode("utf-16"))
    expected = perplexity(*usual)
    assert perplexity(*usual[:2], *usual[4:], "-f", tmp_path / "wide.txt") == expected
    assert perplexity(*usual[:2], "-c", 64, "-e", "-p", corpus.TEXT[:-1].replace("\n", r"\n")) == expected


def test_the_saved_file_holds_each_scored_tokens_log_probabilities(folder, base):
    data = base.read_bytes()
    assert struct.unpack_from("<8siii", data) == (b"_logits_", 64, tiny.N_VOCAB, 4)
    chunks = np.frombuffer(data, "<i4", 4 * 64, 20).reshape(4, 64)
    rows = np.frombuffer(data, [("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", 278)], offset=20 + chunks.nbytes)
    saved = (rows["floor"][:, None] + rows["step"][:, None] * rows["codes"][:, :-1]).reshape(4, 31, -1)
    assert chunks[3, 0] != 0
    logits = engine.logits_of(folder / "llama.gguf", [0, *chunks[3, 1:].tolist()])
    np.testing.assert_allclose(saved[3], engine.log_softmax(logits[32:63]), rtol=0, atol=16 / 65535)


def test_the_divergence_and_its_statistics(folder, usual, tmp_path):
    """The recording is llama.cpp's report against its own base file, both made with `-ub 16 -fa off`."""
    base = tmp_path / "base.kld"
    perplexity(*usual, "-c", 104, "--chunks", 2, "--save-all-logits", base)  # at this size no top token nearly ties
    report = perplexity("-m", folder / "llama-linear.gguf", "--kl-divergence", "--kl-divergence-base", base)
    expected = (commands.ROOT / "tests/recorded/divergence.txt").read_text(encoding="utf-8")
    assert_same_report(report, expected, rtol=5e-3, atol=1e-3)  # some are small differences, or have three decimals


def test_a_model_does_not_diverge_from_itself(usual, base):
    done = commands.run("llama-perplexity", *usual, "--kl-divergence", "--kl-divergence-base", base, "--chunks", 2)
    _, _, last = done.stdout.decode().splitlines()
    assert np.array(NUMBER.findall(last), float)[2:] == pytest.approx([0, 0, 0, 0, 0, 0, 100, 0], abs=1e-4)
    assert b"Only 62 tokens were scored" in done.stderr


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "header needs 20 bytes, but it has 0"),
        (lambda data: data[:-1], "4 chunks need 70980 bytes, but it has 70979"),
        (lambda data: b"GGUF" + data[4:], "not a file of logits"),
        (lambda data: data[:8] + struct.pack("<iii", *[2**31 - 1] * 3) + data[20:], "cut short or damaged"),
        (lambda data: data[:8] + struct.pack("<i", -1) + data[12:], "claims 4 chunks of -1"),
        (lambda data: data[:12] + struct.pack("<i", 276) + data[16:], "with 276 tokens, but this one has 277"),
        (lambda data: data[:20] + struct.pack("<i", 277) + data[24:], "token 277 in a vocabulary of 277"),
        (lambda data: data[:1044] + b"\xff" * 8 + data[1052:], "row 0 holds no probabilities"),
    ],
)
def test_a_damaged_or_foreign_base_is_refused(usual, base, tmp_path, damage, cause):
    (tmp_path / "bad.kld").write_bytes(damage(base.read_bytes()))
    assert cause in refusal(*usual[:2], "--kl-divergence", "--kl-divergence-base", tmp_path / "bad.kld")


def test_a_text_or_size_that_disagrees_with_the_base_is_refused(usual, base):
    arguments = (*usual[:2], "--kl-divergence", "--kl-divergence-base", base)
    assert "other tokens than the text of -p" in refusal(*arguments, "-p", "another text")
    assert "-c is 32, but" in refusal(*arguments, "-c", 32)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-c 512", "the text has 802 tokens, but two chunks of 512 need 1024"),
        ("-c 2", "--ctx-size"),
        ("--chunks 0", "--chunks"),
        ("--hellaswag", "HellaSwag score is not supported"),
        ("--winogrande-tasks 5", "Winogrande score is not supported"),
        ("--multiple-choice", "multiple choice score is not supported"),
        ("--kl-divergence", "needs the base model's predictions"),
        ("--kl-divergence --kl-divergence-base missing.kld", "cannot read missing.kld"),
        ("--ppl-stride 256", "a stride of 256 leaves no context in a window of 256"),
        ("--ppl-stride 8 --save-all-logits x.kld", "--ppl-stride cannot"),
        ("--save-all-logits no/such/folder.kld", "cannot write no/such/folder.kld"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(usual, arguments, cause):
    assert cause in refusal(*usual, *arguments.split())


def test_a_chunk_beyond_the_models_positions_is_refused(folder, usual):
    assert "321 tokens, but this model has only 320" in refusal(*usual[2:], "-m", folder / "gpt2.gguf", "-c", 321)


def test_logits_are_never_saved_over_an_input(folder, usual):
    for name, what in (("llama.gguf", "the model"), ("text.txt", "the text")):
        assert f"it is {what}" in refusal(*usual, "--save-all-logits", folder / name)


def test_a_run_that_is_cut_off_leaves_the_older_file(usual, tmp_path):
    (tmp_path / "base.kld").write_bytes(b"_logits_ older")
    reader, writer = os.pipe()
    os.close(reader)
    command = commands.command("llama-perplexity", *usual, "--save-all-logits", tmp_path / "base.kld")
    with os.fdopen(writer, "wb") as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=subprocess.DEVNULL, timeout=600).returncode == 141
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("base.kld", b"_logits_ older")]
