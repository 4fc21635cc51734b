"""The tools and the older files of models with experts, beside llama.cpp's."""

import numpy as np
import pytest
from pyllama_tools.quantize import main as quantize

from pyllama.convert.quantize.imatrix_file import read_importance
from pyllama.ggml import GgufFile
from tests.conformance import oracles
from tests.conformance.converter import llama_cpp_converter
from tests.support import architectures, commands, corpus, engine, packed
from tests.support.architectures import EXACT, TOKENS
from tests.support.architectures.experts import with_whole_kv_b

NAMES = ["qwen2moe", "gpt-oss", "deepseek2-v3"]


def file_of(folder, name):
    return architectures.gguf(folder, name)


def changed(**keys):
    def change(path):
        arch = GgufFile(path).metadata["general.architecture"]
        return engine.rewrite(path, path.with_suffix(".new.gguf"), {f"{arch}.{k}": v for k, v in keys.items()})

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek2-v3", with_whole_kv_b),
        ("deepseek2-v3", changed(**{"attention.temperature_scale": 0.3, "attention.temperature_length": 16})),
        ("gpt-oss", changed(**{"rope.scaling.yarn_truncate": True})),
        ("gpt-oss", changed(**{"rope.scaling.yarn_truncate": True, "rope.freq_base_swa": 50.0})),
        ("granite", changed(**{"rope.scaling.finetuned": False})),
    ],
)
def test_a_variant_of_a_file_gives_llama_cpps_logits(tmp_path, name, change):
    path = change(file_of(tmp_path, name))
    theirs = oracles.llama_cpp_logits(path, TOKENS, n_threads=1, n_threads_batch=1, **EXACT)
    assert engine.relative_error(engine.logits_of(path, TOKENS, **EXACT), theirs) < 2e-3


def test_both_converters_make_the_same_bytes_of_quantized_checkpoints(tmp_path):
    pairs = []
    with llama_cpp_converter() as convert:
        for method in ("mxfp4", "fp8"):  # llama.cpp's fails on packed ternary weights
            path = architectures.converted(folder := packed.write_twins(tmp_path / method, method)[0])
            pairs.append((GgufFile(path).tensors, GgufFile(convert(folder, path)).tensors))
    for ours, theirs in pairs:
        assert {name: t.type for name, t in ours.items()} == {name: t.type for name, t in theirs.items()}
        assert [name for name in ours if not np.array_equal(ours[name].buffer.read(), theirs[name].buffer.read())] == []


def test_both_converters_read_the_same_values_of_the_other_methods(tmp_path):
    integers = ("gptq", "gptq-2", "gptq-v2", "pack-quantized", "int-quantized")
    with llama_cpp_converter() as convert:
        for method in (*integers, "fp8-rows", "fp8-tensor", "nvfp4-packed"):
            path = architectures.converted(folder := packed.write_twins(tmp_path / method, method)[0])
            ours, theirs = packed.values(path), packed.values(convert(folder, path))
            assert ours.keys() == theirs.keys(), method
            assert [name for name in ours if not np.allclose(ours[name], theirs[name], 1e-6, 0)] == [], method
            expected = oracles.llama_cpp_logits(path, TOKENS[:20], n_threads=1, n_threads_batch=1, **EXACT)
            errors = map(engine.relative_error, engine.logits_of(path, TOKENS[:20], **EXACT), expected)
            assert np.median(list(errors)) < (0.05 if method == "nvfp4-packed" else 2e-3), method


@pytest.mark.parametrize("name", [*NAMES, "glm4moe"])
def test_each_tensor_gets_the_same_type(tmp_path, capsys, name):
    path = file_of(tmp_path, name)
    for recipe in ("MXFP4_MOE", "Q8_0", "Q4_K_M", "Q4_K_S", "Q3_K_M", "Q2_K", "IQ3_XS", "IQ4_XS", "Q5_K_M"):
        assert quantize(arguments := ["--dry-run", str(path), recipe]) == 0
        types = {line.split()[0]: line.split()[-3] for line in capsys.readouterr().out.splitlines() if "->" in line}
        assert types == oracles.llama_cpp_types(arguments)[0], recipe


@pytest.mark.parametrize("name", ["qwen2moe", "deepseek2-v3"])
def test_importance_is_summed_and_counted_for_each_expert(tmp_path, name):
    path, files = file_of(tmp_path, name), (tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
    flags = ("-m", path, "-f", corpus.write_text(tmp_path), "-c", 64, "--chunks", 2, "-ctk", "f32", "-ctv", "f32")
    commands.output("llama-imatrix", *flags, "-o", files[0])
    assert oracles.llama_cpp_tool("llama-imatrix", *flags, "-t", 1, "-fa", "off", "-o", files[1]).returncode == 0
    ours, theirs = (read_importance(file).entries for file in files)
    assert ours.keys() == theirs.keys()
    for weight, entry in theirs.items():
        np.testing.assert_allclose(ours[weight].means(), entry.means(), 2e-3, err_msg=weight)
        assert "_exps" not in weight or ours[weight].counts.tolist() == entry.counts.tolist()
    target = tmp_path / "guided.gguf"
    assert oracles.llama_cpp_tool("llama-quantize", "--imatrix", files[0], path, target, "Q4_0").returncode == 0
    commands.output("llama-quantize", "--imatrix", files[1], path, target, "Q4_0")
