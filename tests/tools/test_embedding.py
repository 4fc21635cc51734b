import json
import re

import numpy as np
import pytest
from pyllama_tools.embedding.main import main

from tests.support import commands, engine, probes, tiny_encoders
from tests.support import embedding_cases as cases


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return engine.tiny_gguf(tmp_path_factory.mktemp("deep"), sizes=cases.DEEP)


@pytest.fixture
def output(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", cases.RUNS)
def test_pooling_norms_and_control_vectors_are_llama_cpps(deep, tmp_path, output, name):
    found = np.array(json.loads(output(*cases.run_flags(name, deep, cases.control_vectors(tmp_path)))))
    expected = probes.recorded("embeddings")[f"run {name}"]
    assert found.shape == expected.shape
    assert engine.relative_error(found, expected) < 3e-3


@pytest.mark.parametrize("case", range(len(cases.LAYOUTS)))
def test_the_layout_is_llama_cpps(deep, output, case):
    found, expected = output("-m", deep, *cases.LAYOUTS[case]), probes.recorded("embedding_layouts")[case]
    layouts = [re.sub(r"\d+(\.\d+)?", lambda m: "0" * len(m[1] or "0"), text) for text in (found, expected)]
    assert layouts[0] == layouts[1]
    numbers = [np.array(re.findall(r"-?[\d.]*\d", text), float) for text in (found, expected)]
    assert np.allclose(*numbers, atol=0.011 if "0" not in cases.LAYOUTS[case] else 60)


def test_a_file_of_lines_may_have_any_encoding_and_line_ends(deep, tmp_path, output):
    (tmp_path / "texts").write_text("one\r\ntwo é\r\n", encoding="utf-16", newline="")
    expected = output("-m", deep, "-p", r"one\ntwo é")
    assert output("-m", deep, "-f", tmp_path / "texts") == expected
    assert output("-m", deep, "-p", "one<#>two é", "--embd-separator", "<#>", "-np", 1) == expected


@pytest.mark.parametrize("text", ["one\rtwo\r", "one\ntwo\n\n\n", "one\r\ntwo\r\n  \r\n"])
def test_a_file_gives_one_embedding_for_each_line_of_text(deep, tmp_path, output, text):
    (tmp_path / "texts").write_text(text, newline="")
    assert output("-m", deep, "-f", tmp_path / "texts") == output("-m", deep, "-p", "one\ntwo")


def test_a_file_with_no_text_is_refused(tmp_path, capsys):
    (tmp_path / "texts").write_text(" \n")
    assert main(["-m", str(tiny_encoders.gguf(tmp_path)), "-f", str(tmp_path / "texts")]) == 1
    assert "holds no text" in capsys.readouterr().err


def test_disabling_the_log_leaves_the_results(deep, output):
    done = commands.run("llama-embedding", "-m", deep, "-p", "one", "-v", "--log-disable")
    assert (done.stdout.decode(), done.stderr) == (output("-m", deep, "-p", "one"), b"")


def test_pairs_are_ranked_with_their_labels(tmp_path, output):
    pairs = "\n".join(f"{tiny_encoders.QUERY}\t{document}" for document in tiny_encoders.DOCUMENTS)
    printed = output("-m", tiny_encoders.gguf(tmp_path, "bert-classes"), "-p", pairs)
    lines = re.findall(r"rerank score (\d): +(\S+) \[(\w+)\]", printed)
    assert [(at, label) for at, _, label in lines] == [(at, label) for at in "012" for label in ("no", "yes", "maybe")]
    expected = probes.recorded("embeddings")["bert-classes"].reshape(-1)
    assert np.allclose([float(score) for _, score, _ in lines], expected, atol=3e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give the texts"),
        (["-p", "one\n\ntwo"], "input 1 is empty"),
        (["-p", "abcdefghi", "-c", "8"], "input 0 has 9 tokens, but the context holds 8"),
        (["-p", "one", "--pooling", "rank"], "no classification head"),
        (["-p", "one", "--embd-separator", ""], "cannot be empty"),
    ],
)
def test_a_refusal_prints_nothing_else(deep, capsys, words, message):
    assert main(["-m", str(deep), *words]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert message in printed.err
