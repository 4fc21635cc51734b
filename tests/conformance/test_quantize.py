"""llama-quantize and its companions, beside llama.cpp's own programs."""

import numpy as np
import pytest

from pyllama.convert.hf.converter import convert
from pyllama.convert.quantize.imatrix_file import read_importance
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.ggml import GgufFile
from pyllama.ggml.quants import dequantize
from tests.conformance import oracles
from tests.support import commands, engine, probes

BY_RULE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
NEED_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "IQ3_XXS", "IQ3_XS")
EITHER_WAY = ("Q2_K", "IQ3_S", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_S", "Q6_K")
RUNS = [(name, name in NEED_IMPORTANCE) for name in RECIPES] + [(name, True) for name in EITHER_WAY]
TOKENS = list(range(1000, 1004))


def run(tool, *arguments):
    done = oracles.llama_cpp_tool(tool, *arguments)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.fixture(scope="module", params=["135M", "1.7B"])
def inputs(request, tmp_path_factory):
    """An F16 file, of two layers for the larger model, and llama.cpp's importance matrix for it."""
    folder, name = tmp_path_factory.mktemp("inputs"), probes.SMOL.replace("135M", request.param)
    model, importance = folder / "model.gguf", folder / "importance.gguf"
    pruning = ["--prune-layers", ",".join(map(str, range(2, 24)))] if request.param == "1.7B" else []
    commands.output("llama-quantize", *pruning, oracles.checkpoint_folder(name), model, "F16")
    text = engine.public_data("wikitext-2-test-head.txt")
    run("llama-imatrix", "-m", model, "-f", text, "--chunks", 2, "--no-ppl", "-o", importance)
    return model, importance


def error_ratio(tensor, original, importance):
    """Ours over ggml's, on a sample of the rows, which ggml encodes one by one. Zero if the bytes are the same."""
    step = max(1, original.size // 150_000)
    ours, source = (np.ascontiguousarray(t.buffer.read().reshape(t.shape[0], -1)[::step]) for t in (tensor, original))
    true = dequantize(source, original.type)
    theirs = oracles.ggml_encode(true, tensor.type, importance)
    decoded = [oracles.ggml_decode(data, tensor.type) for data in (ours, theirs)]
    np.testing.assert_array_equal(dequantize(ours, tensor.type), decoded[0])
    errors = [probes.squared_error(values, true, importance) for values in decoded]
    return 0.0 if np.array_equal(ours, theirs) else errors[0] / errors[1]


@pytest.mark.parametrize(("recipe", "guided"), RUNS)
def test_a_recipe_gives_the_same_types_and_no_more_error(inputs, tmp_path, recipe, guided):
    (model, importance), path = inputs, tmp_path / "ours.gguf"
    flags, means = (["--imatrix", importance], read_importance(importance).means()) if guided else ([], {})
    commands.output("llama-quantize", *flags, model, path, recipe)
    original, ours = GgufFile(model).tensors, GgufFile(path).tensors
    if recipe == "Q2_0":  # which only the newer library has
        theirs = GgufFile(oracles.llama_cpp_quantize(model, tmp_path / "theirs.gguf", recipe)).tensors
        assert {name: t.type for name, t in ours.items()} == {name: t.type for name, t in theirs.items()}
    elif recipe != "Q1_0" or ours["token_embd.weight"].shape[1] % 128 == 0:  # llama.cpp has no fallback for it
        types, _ = oracles.llama_cpp_types(["--dry-run", *flags, model, recipe])
        assert {name: tensor.type.name for name, tensor in ours.items()} == types
    quantized = [tensor for tensor in ours.values() if tensor.type.block_size > 1]
    worst = max((error_ratio(t, original[t.name], means.get(t.name)) for t in quantized), default=0.0)
    print(f"\n{recipe}{' with importance' * guided}: " + (f"worst error ratio {worst:.3f}" if worst else "identical"))
    assert worst <= 1.01
    if recipe in (*BY_RULE, "F16", "BF16", "F32") and not guided:
        run("llama-quantize", model, tmp_path / "theirs.gguf", recipe)
        for name, theirs in GgufFile(tmp_path / "theirs.gguf").tensors.items():
            assert theirs.type.name == "Q6_K" or np.array_equal(ours[name].buffer.read(), theirs.buffer.read()), name
        (tmp_path / "theirs.gguf").unlink()
    assert np.isfinite(oracles.llama_cpp_logits(path, TOKENS)).all()
    path.unlink()


def test_each_engine_reads_the_others_shards(tmp_path):
    whole = tmp_path / "whole.gguf"
    convert(oracles.checkpoint_folder(probes.SMOL), whole, RECIPES["Q8_0"], "smol")
    for limit in (["--split-max-tensors", 100], ["--split-max-size", "50M", "--no-tensor-first-split"]):
        folders = [tmp_path / f"{who}{limit[1]}" for who in ("ours", "theirs")]
        for folder in folders:
            folder.mkdir()
        commands.output("llama-gguf-split", *limit, whole, folders[0] / "m")
        run("llama-gguf-split", *limit, whole, folders[1] / "m")
        ours, theirs = ({path.name: path.read_bytes() for path in sorted(folder.iterdir())} for folder in folders)
        assert list(ours) == list(theirs)
        assert [name for name in ours if ours[name] != theirs[name]] == []
    first = folders[0] / next(iter(ours))
    np.testing.assert_array_equal(oracles.llama_cpp_logits(first, TOKENS), oracles.llama_cpp_logits(whole, TOKENS))
    run("llama-gguf-split", "--merge", first, tmp_path / "merged.gguf")
    np.testing.assert_array_equal(engine.logits_of(tmp_path / "merged.gguf", TOKENS), engine.logits_of(whole, TOKENS))
