"""Rarer files and checkpoints, beside llama.cpp, its converter and transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations import bitnet

from pyllama.common.embedding import embed
from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.ggml import GgufFile
from tests.conformance import oracles
from tests.conformance.converter import llama_cpp_converter
from tests.support import architectures, engine, packed, rotated, variants
from tests.support.architectures import CASES, EXACT, TOKENS


@pytest.fixture(scope="module")
def convert():
    with llama_cpp_converter() as function:
        yield function


def assert_same_tensors(ours, theirs):
    ours, theirs = GgufFile(ours).tensors, GgufFile(theirs).tensors
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        np.testing.assert_array_equal(tensor.numpy(), theirs[name].numpy(), name)


@pytest.mark.parametrize("name", [name for name in variants.SCALED if not CASES[name].unlike_llama_cpp])
def test_factors_that_are_kept_apart_give_llama_cpps_logits(tmp_path, name):
    path = variants.write_scaled(tmp_path, name)
    theirs = oracles.llama_cpp_logits(path, TOKENS, n_threads=1, n_threads_batch=1, **EXACT)
    error = engine.relative_error(engine.logits_of(path, TOKENS, **EXACT), theirs)
    print(f"\n{name}: {error:.1e} from llama.cpp")
    assert error < 2e-3


@pytest.mark.parametrize("tied", [False, True])
def test_a_reranker_scores_as_its_model_card_says_and_converts_as_in_llama_cpp(tmp_path, convert, tied):
    path = architectures.converted(folder := variants.write_reranker(tmp_path / "Qwen3-Reranker", tied))
    weights = np.exp(oracles.transformers_logits(folder, TOKENS)[-1, [271, 272]])
    scores = embed(engine.context(engine.load(path), **EXACT), [TOKENS])[0]
    np.testing.assert_allclose(scores, weights / weights.sum(), atol=1e-4)
    headless = engine.rewrite(path, tmp_path / "headless.gguf", tensors={"output.weight": None})
    assert_same_tensors(headless, theirs := convert(folder, path))  # which drops an output that is not tied
    for key in ("qwen3.pooling_type", "qwen3.classifier.output_labels"):
        assert GgufFile(path).metadata[key] == GgufFile(theirs).metadata[key]
    bare = GgufFile(str(theirs).replace("-theirs-", "-bare-")).metadata  # before our tokenizer's keys were added
    assert GgufFile(path).metadata["tokenizer.chat_template.rerank"] == bare["tokenizer.chat_template.rerank"]


def test_rwkv7_in_its_authors_layout_converts_as_in_llama_cpp(tmp_path, convert):
    path = architectures.converted(folder := variants.write_authors_rwkv7(tmp_path / "own"))
    assert_same_tensors(path, convert(folder, path))


@pytest.mark.parametrize("kind", ["bitlinear", "autobitlinear"])
def test_packed_ternary_weights_are_those_that_transformers_multiplies_by(tmp_path, kind):
    """Its layers round their inputs to 8 bits, which leaves the identity matrix as it is."""
    folder, name = packed.write_twins(tmp_path, kind)[0], "model.layers.1.mlp.up_proj"
    ours, saved = Checkpoint(folder).read(f"{name}.weight"), load_file(folder / "model.safetensors")
    rows, columns = ours.shape
    layer = (bitnet.BitLinear if kind == "bitlinear" else bitnet.AutoBitLinear)(
        columns, rows, False, dtype=torch.float32
    )
    if kind == "autobitlinear":  # as from_pretrained does
        saved[f"{name}.weight"] = bitnet.unpack_weights(saved[f"{name}.weight"], torch.float32)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        layer.load_state_dict({part: saved[f"{name}.{part}"] for part in ("weight", "weight_scale")})
        np.testing.assert_allclose(ours, layer(torch.eye(columns)).numpy().T, 1e-6)


def test_a_checkpoint_with_rotated_weights_converts_as_in_llama_cpp(tmp_path, convert):
    path = architectures.converted(folder := rotated.write_checkpoints(tmp_path, "qwen35")[0])
    own, other = packed.values(path), packed.values(theirs := convert(folder, path))
    assert [name for name in own.keys() | other.keys() if not np.allclose(own[name], other[name], 1e-6, 0)] == []
    ours, theirs = (
        {k: v for k, v in GgufFile(one).metadata.items() if k.startswith("prism.")} for one in (path, theirs)
    )
    for keys in (ours, theirs):
        keys["prism.hadamard.weight_names"] = sorted(keys["prism.hadamard.weight_names"])
    np.testing.assert_equal(ours, theirs)
