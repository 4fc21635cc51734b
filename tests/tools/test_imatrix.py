import os

import numpy as np
import pytest

from pyllama.convert.quantize.imatrix_file import (
    Importance,
    ImportanceMatrix,
    read_importance,
    write_importance,
    write_importance_dat,
)
from pyllama.ggml import GgufFile, constant
from tests.support import architectures, commands, corpus, engine, tiny

# From llama.cpp build 9222: the total of each weight's sums, and the sum of its column 5.
FROM_LLAMA_CPP = {
    **{f"blk.0.attn_{part}.weight": (7536.93, 80.705) for part in "qkv"},
    "blk.0.attn_output.weight": (1065.21, 10.8391),
    **{f"blk.0.ffn_{part}.weight": (13207, 518.218) for part in ("gate", "up")},
    "blk.0.ffn_down.weight": (6137.59, 89.3933),
    **{f"blk.1.attn_{part}.weight": (12234.7, 826.892) for part in "qkv"},
    "blk.1.attn_output.weight": (5224.48, 77.3976),
    **{f"blk.1.ffn_{part}.weight": (14153.4, 303.638) for part in ("gate", "up")},
    "blk.1.ffn_down.weight": (9233.96, 10.706),
    "output.weight": (12656.5, 414.961),
}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imatrix")
    return ("-m", corpus.model(folder), "-f", corpus.write_text(folder), "-c", 64)


def collect(target, *arguments):
    commands.output_here("llama-imatrix", *arguments, "-o", target)
    return read_importance(target, chunk_size=64)


def refusal(*arguments):
    return commands.refusal_here("llama-imatrix", *arguments)


def assert_same_sums(matrix, expected, rtol=0):
    assert matrix.entries.keys() == expected.entries.keys()
    assert matrix.chunk_count == expected.chunk_count
    for name, entry in expected.entries.items():
        np.testing.assert_allclose(matrix.entries[name].sums, entry.sums, rtol)
        np.testing.assert_array_equal(matrix.entries[name].counts, entry.counts)


def test_the_sums_and_counts_are_llama_cpps(usual, tmp_path):
    flags = ("--chunks", 3, "--chunk", 1, "--parse-special", "--process-output")
    matrix = collect(tmp_path / "m.gguf", *usual, *flags)
    assert (matrix.datasets, matrix.chunk_count, matrix.chunk_size) == ([str(usual[3])], 3, 64)
    assert matrix.entries.keys() == FROM_LLAMA_CPP.keys()
    for name, entry in matrix.entries.items():
        assert (entry.sums.sum(), entry.sums[0, 5]) == pytest.approx(FROM_LLAMA_CPP[name], rel=1e-3)
        assert entry.counts.tolist() == [192]


def test_a_quantized_model_gives_the_same_sums_whatever_the_batch_and_its_usual_perplexity(usual, tiny_path, tmp_path):
    arguments = (*usual[2:], "-m", tiny_path, "--chunks", 2)
    report = commands.output_here("llama-imatrix", *arguments, "-o", tmp_path / "a.gguf")
    assert report == commands.output_here("llama-perplexity", *arguments)
    other = ("--no-ppl", "-b", 21, "-ub", 5, "-t", 1, "-o", tmp_path / "b.gguf")
    assert commands.output_here("llama-imatrix", *arguments, *other) == ""
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert read_importance(tmp_path / "a.gguf").entries.keys() == FROM_LLAMA_CPP.keys() - {"output.weight"}


def test_a_tied_head_is_collected_under_the_embeddings_name(usual, tmp_path):
    model = corpus.model(tmp_path, "llama-tied-biased")
    matrix = collect(tmp_path / "m.gguf", *usual[2:], "-m", model, "--process-output", "--no-ppl")
    gain = GgufFile(model).tensors["output_norm.weight"].numpy()
    normalized = matrix.means()["token_embd.weight"] / gain**2  # the head follows an RMS norm
    assert normalized.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", architectures.CASES)
def test_every_architecture_gives_sums_for_its_own_tensors(usual, case_file, tmp_path, name):
    flags = ("-m", case_file(name), "--chunks", 1, "--no-ppl", "--process-output")
    tensors, entries = GgufFile(case_file(name)).tensors, collect(tmp_path / "m.gguf", *usual[2:], *flags).entries
    assert len(entries) > 1
    assert all(entry.sums.shape[-1] == tensors[key].shape[-1] for key, entry in entries.items())


def test_matrices_outside_the_layers_are_collected(usual, case_file, tmp_path):
    matrix = collect(tmp_path / "m.gguf", *usual[2:], "-m", case_file("qwen4exp"), "--chunks", 1, "--no-ppl")
    assert "output_hc_down.weight" in matrix.entries
    assert "output.weight" not in matrix.entries


def test_a_matrix_that_multiplies_a_constant_is_not_collected(usual, case_file, tmp_path):
    flags = (*usual[2:], "-m", case_file("metis16"), "--chunks", 1, "--no-ppl")
    assert_same_sums(*(collect(tmp_path / f"{n}.gguf", *flags, "-ub", n) for n in (64, 8)), rtol=1e-4)


@pytest.mark.parametrize("write", [write_importance, write_importance_dat])
def test_a_run_resumes_from_a_matrix_with_a_nameless_entry(usual, tmp_path, write):
    first = collect(tmp_path / "first.gguf", *usual, "--chunks", 1)
    first.entries[""] = Importance(np.ones((1, 3), np.float32), np.array([64]))
    write(tmp_path / "old", first)
    resumed = collect(tmp_path / "m.gguf", *usual, "--chunks", 1, "--in-file", tmp_path / "old")
    assert (resumed.entries.keys(), resumed.chunk_count) == (first.entries.keys() - {""}, 2)


def test_a_run_can_be_saved_on_the_way_resumed_merged_and_converted(usual, tmp_path):
    whole = collect(tmp_path / "whole.gguf", *usual, "--chunks", 5, "--save-frequency", 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["whole.gguf", "whole.gguf.at_2", "whole.gguf.at_4"]
    start, rest = tmp_path / "whole.gguf.at_2", ("--chunk", 2, "--chunks", 3)
    collect(tmp_path / "re,st.dat", *usual, *rest, "--output-format", "dat")
    assert (tmp_path / "re,st.dat").read_bytes()[:4] == (14).to_bytes(4, "little")
    merged = collect(tmp_path / "merged.gguf", "--in-file", f'{start},"{tmp_path / "re,st.dat"}"', "-c", 64)
    assert_same_sums(merged, whole, rtol=1e-6)
    assert merged.datasets == 2 * whole.datasets
    assert_same_sums(collect(start, *usual, *rest, "--in-file", start), whole, rtol=1e-6)


def test_a_failure_names_the_weight_and_leaves_the_last_output(usual, tmp_path):
    embedding = GgufFile(usual[1]).tensors["token_embd.weight"].numpy().copy()
    embedding[tiny.byte_tokens(b"Z")] = np.nan
    model = engine.rewrite(usual[1], tmp_path / "nan.gguf", tensors={"token_embd.weight": constant(embedding)})
    text = "x" * (3 * 64 + 10) + "Z" + "x" * 64
    arguments = ("-m", model, "-p", text, "-c", 64, "--no-ppl", "-ofreq", 2, "-o", tmp_path / "m.gguf")
    done = commands.run("llama-imatrix", *arguments)
    assert done.returncode == 1
    assert b"the input of blk.0.attn_q.weight is NaN" in done.stderr
    assert read_importance(tmp_path / "m.gguf").chunk_count == 2


def test_the_output_is_never_an_input_under_any_name(usual, tmp_path):
    model, text = usual[1], usual[3]
    before = model.read_bytes(), text.read_bytes()
    (tmp_path / "soft").symlink_to(model)
    os.link(text, tmp_path / "hard")
    for target, what in ((model, "model"), (tmp_path / "soft", "model"), (text, "text"), (tmp_path / "hard", "text")):
        assert f"it is the {what}" in refusal(*usual, "-o", target)
    assert (model.read_bytes(), text.read_bytes()) == before

    first, second = (tmp_path / f"m-0000{part}-of-00002.gguf" for part in (1, 2))
    first.touch()
    second.touch()
    assert "it is the model" in refusal(*usual[2:], "-m", first, "-o", second)
    folder = model.with_suffix("")
    assert "it is the model" in refusal(*usual[2:], "-m", folder, "-o", folder / "model.safetensors")


def matrix_file(path, **means):
    entries = {
        name.replace("_", ".", 2) + ".weight": Importance(2 * np.array([values], np.float32), np.array([2]))
        for name, values in means.items()
    }
    write_importance(path, ImportanceMatrix(entries, [], 1, 2))
    return path


def test_another_models_matrix_is_refused_before_the_text_is_read(usual, tmp_path):
    other = matrix_file(tmp_path / "other.gguf", blk_0_attn_q=[1, 2])
    line = refusal(*usual, "--in-file", other, "-o", tmp_path / "m.gguf")
    assert "blk.0.attn_q.weight has 2 columns, but 64 in the model" in line
    assert "a model, not an importance matrix" in refusal("--in-file", usual[1], "-o", tmp_path / "m.gguf")


def test_statistics_of_a_matrix_small_enough_to_work_out(tmp_path):
    path = matrix_file(tmp_path / "m.gguf", blk_0_up=[1, 1, 1, 1], blk_1_up=[0, 0, 2, 6], blk_1_down=[0, 0], output=[3])
    assert [
        line.split()
        for line in commands.output_here("llama-imatrix", "--in-file", path, "--show-statistics").splitlines()
    ] == [
        line.split()
        for line in (
            "Layer Tensor Σ(Act²) Min Max μ σ % Active N Entropy E (norm) ZD CosSim",
            "1 down   0.00 0.0000 0.0000 0.00 0.00   0.00% 2 0.0000   0.00%  0.00% 0.0000",
            "- output 3.00 3.0000 3.0000 3.00 0.00 100.00% 1 0.0000   0.00%  0.00% 0.0000",
            "1 up     8.00 0.0000 6.0000 2.00 2.45  50.00% 4 0.8113  40.56% 25.00% 0.6325",
            "0 up     4.00 1.0000 1.0000 1.00 0.00 100.00% 4 2.0000 100.00%  0.00% 0.0000",
            "",
            "Layer μΣ(Act²) μZD μCosSim",
            "0 4.00  0.0000% 0.0000",
            "1 5.33 16.6667% 0.4216",
        )
    ]
    assert "output.weight holds NaN" in refusal("--in-file", matrix_file(path, output=[np.nan]), "--show-statistics")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give a text with -f, or a matrix with --in-file"),
        ("--show-statistics", "needs a matrix"),
        ("--in-file MATRIX --show-statistics -o x.gguf", "--output-file cannot be given with --show-statistics"),
        ("--in-file MATRIX --process-output", "--process-output needs a text"),
        ("--in-file MATRIX -o no/such/folder.gguf", "cannot write no/such/folder.gguf"),
        ("--in-file MATRIX -p x -m missing.gguf", "cannot open missing.gguf"),
        ("--in-file missing.dat", "cannot open missing.dat"),
        ("-ofreq 0", "--output-frequency"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tmp_path, arguments, cause):
    matrix = matrix_file(tmp_path / "m.gguf", output=[1])
    assert cause in refusal(*(matrix if word == "MATRIX" else word for word in arguments.split()))


def test_skipping_too_much_is_refused_with_both_counts(usual, tmp_path):
    line = refusal(*usual, "--chunk", 11, "-o", tmp_path / "m.gguf")
    assert "the text has 802 tokens, but two chunks of 64 after the first 11 need 832" in line


def test_each_expert_has_its_own_sums_and_count(usual, tmp_path):
    model = architectures.converted(
        architectures.write_checkpoint(tmp_path / "m", "qwen2moe", architectures.recorded("qwen2moe")[0])
    )
    first = collect(tmp_path / "a.gguf", *usual[2:], "-m", model, "--chunks", 2, "-ctk", "f32", "-ctv", "f32").entries
    router, up, down = (first[f"blk.1.ffn_{part}.weight"] for part in ("gate_inp", "up_exps", "down_exps"))
    assert up.counts.tolist() == down.counts.tolist() == [103, 89, 73, 7, 3, 109]  # from llama.cpp
    assert (up.sums.shape, down.sums.shape) == ((6, 64), (6, 32))
    np.testing.assert_allclose(up.sums.sum(axis=0), 3 * router.sums[0], 1e-5)  # each token goes to three
    more = collect(tmp_path / "b.gguf", *usual[2:], "-m", model, "--chunks", 1, "--in-file", tmp_path / "a.gguf")
    assert more.entries["blk.1.ffn_up_exps.weight"].counts.sum() == 3 * 3 * 64
