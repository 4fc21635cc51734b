"""Logits beside those of transformers and llama.cpp, on 200 tokens of WikiText. Run with -s to see the figures."""

import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pyllama.convert.hf.converter import convert
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.ggml import GgufFile
from tests.conformance import oracles
from tests.support import tiny
from tests.support.engine import logits_of, mean_kl, public_data, relative_error, tiny_gguf
from tests.support.probes import GPT2, SMOL


@cache
def truth(name):
    folder = oracles.checkpoint_folder(name)
    text = public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8")[:3000]
    tokens = oracles.transformers_tokenizer(folder)(text).input_ids[:200]
    return tokens, oracles.transformers_logits(folder, tokens)


def divergences(name, path):
    """Ours and llama.cpp's, from transformers in float32."""
    tokens, expected = truth(name)
    ours, theirs = (mean_kl(expected, run(path, tokens)) for run in (logits_of, oracles.llama_cpp_logits))
    print(f"\n{path.name}: KL {ours:.3g}; llama.cpp {theirs:.3g}; ratio {ours / theirs:.2f}")
    return ours, theirs


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")

    @cache
    def get(name, type_name):
        target = folder / f"{name.split('/')[1]}-{type_name}.gguf"
        convert(oracles.checkpoint_folder(name), target, RECIPES[type_name], name)
        return target

    yield get
    shutil.rmtree(folder)


@pytest.mark.parametrize(("name", "type_name"), [(SMOL, "F32"), (SMOL, "F16"), (SMOL, "BF16"), (GPT2, "F32")])
def test_unquantized_models_match_transformers_and_run_in_llama_cpp(converted, name, type_name):
    ours, theirs = divergences(name, converted(name, type_name))
    assert ours < 1e-5
    assert theirs < 1e-3  # it rounds activations to the weights' type


def test_float32_weights_rounded_to_f16_lose_no_more_than_in_llama_cpp(converted):
    ours, theirs = divergences(GPT2, converted(GPT2, "F16"))
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("name", [SMOL, GPT2])
@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K_M", "Q6_K"])
def test_quantized_files_lose_no_more_than_in_llama_cpp(converted, tmp_path, name, type_name):
    path = tmp_path / f"{name.split('/')[1]}-{type_name}.gguf"
    oracles.llama_cpp_quantize(converted(name, "F32"), path, type_name)
    ours, theirs = divergences(name, path)
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("name", [SMOL, GPT2])
@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0"])
def test_both_converters_write_the_same_model(converted, tmp_path, name, type_name):
    # llama.cpp's converter stops at GPT-2's stored attention masks, so it gets a copy without them.
    folder = shutil.copytree(oracles.checkpoint_folder(name), tmp_path / "checkpoint")
    if name == GPT2:
        weights = load_file(folder / "model.safetensors")
        save_file({k: v for k, v in weights.items() if not k.endswith(".attn.bias")}, folder / "model.safetensors")
    their_path = oracles.llama_cpp_convert(folder, tmp_path / "theirs.gguf", type_name.lower())
    ours, theirs = GgufFile(converted(name, type_name)), GgufFile(their_path)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for key, tensor in ours.tensors.items():
        assert (tensor.type, tensor.shape) == (theirs.tensors[key].type, theirs.tensors[key].shape)
        assert np.array_equal(tensor.buffer.read(), theirs.tensors[key].buffer.read()), key
    for key, value in theirs.metadata.items():
        if not key.startswith("general.") and key not in (
            "tokenizer.ggml.clean_spaces",
            "tokenizer.ggml.add_space_prefix",
        ):
            assert np.array_equal(ours.metadata[key], value), key
    tokens = truth(name)[0]
    np.testing.assert_array_equal(logits_of(their_path, tokens), logits_of(ours.path, tokens))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_small_models_match_both_oracles(tmp_path, name):
    path = tiny_gguf(tmp_path, name)
    ours = logits_of(path, tiny.TOKENS)
    assert relative_error(ours, oracles.transformers_logits(tmp_path / name, tiny.TOKENS)) < 1e-3
    if name != "llama-yarn-tuned":  # llama.cpp does not read the betas of a llama model
        assert relative_error(ours, oracles.llama_cpp_logits(path, tiny.TOKENS)) < 2e-3
