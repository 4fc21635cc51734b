import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import include_api as api
from pyllama.ggml import GgufFile, constant
from tests.support import architectures, engine, tiny_adapters
from tests.support.architectures import CASES, EXACT, ROWS, TOKENS


def checkpoint(folder, name):
    return architectures.write_checkpoint(folder / name, name, architectures.recorded(name)[0])


def assert_as_recorded(path, name):
    assert engine.relative_error(engine.logits_of(path, TOKENS, **EXACT)[ROWS], architectures.recorded(name)[1]) < 1e-4


def test_an_early_file_with_the_checkpoints_own_input_matrix_and_only_an_interval(tmp_path):
    folder = checkpoint(tmp_path, "qwen3next")
    own, changes = load_file(folder / "model.safetensors"), {}
    for layer in (0, 2):
        joint = constant(own[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"])
        changes |= {f"blk.{layer}.{name}.weight": None for name in ("attn_qkv", "attn_gate")}
        changes[f"blk.{layer}.ssm_in.weight"] = joint
    keys = {"qwen3next.attention.recurrent_layers": None}
    assert_as_recorded(
        engine.rewrite(architectures.converted(folder), tmp_path / "old.gguf", keys, changes), "qwen3next"
    )


def test_a_newer_file_with_matrices_joined_in_pairs(tmp_path):
    path, changes = architectures.converted(checkpoint(tmp_path, "qwen35")), {}
    tensors = GgufFile(path).tensors
    for layer in (0, 2):
        for joined, pair in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ):
            names = [f"blk.{layer}.{name}.weight" for name in pair]
            changes |= dict.fromkeys(names)
            changes[f"blk.{layer}.{joined}.weight"] = constant(np.vstack([tensors[name].numpy() for name in names]))
    assert_as_recorded(engine.rewrite(path, tmp_path / "joined.gguf", tensors=changes), "qwen35")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
            "layer_types has layers of the kind",
        ),
        ({"linear_num_value_heads": 5}, "5 value heads cannot share 2 key heads"),
        ({"mlp_only_layers": [1]}, "mlp_only_layers"),
    ],
)
def test_a_configuration_that_cannot_run_is_refused(tmp_path, change, message):
    folder = checkpoint(tmp_path, "qwen3next")
    (folder / "config.json").write_text(json.dumps(CASES["qwen3next"].config | change))
    with pytest.raises(api.LlamaError, match=message):
        architectures.converted(folder)


@pytest.mark.parametrize("name", ["qwen35", "qwen3next"])
def test_an_adapter_is_rearranged_as_the_matrices_that_it_changes(tmp_path, name):
    folder, rng, factors = checkpoint(tmp_path, name), np.random.RandomState(0), {}
    base, tensors = (
        architectures.converted(folder).rename(tmp_path / "base.gguf"),
        load_file(folder / "model.safetensors"),
    )
    for key in [key for key in tensors if "linear_attn" in key and "proj" in key]:
        b, a = (rng.standard_normal((size, 2)).astype(np.float32) / 5 for size in tensors[key].shape)
        tensors[key] += b @ a.T
        module = f"base_model.model.{key.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a.T.copy(), f"{module}.lora_B.weight": b}
    save_file(tensors, folder / "model.safetensors")
    settings = {"r": 2, "lora_alpha": 2}
    path = tiny_adapters.lora_gguf(tmp_path, base, config=settings, edit=lambda own: own.clear() or own.update(factors))
    model = engine.load(base)
    ctx = engine.context(model, **EXACT)
    api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, path)], [1])
    merged = engine.logits_of(architectures.converted(folder), TOKENS, **EXACT)
    assert engine.relative_error(engine.decode_all(ctx, TOKENS), merged) < 1e-4
