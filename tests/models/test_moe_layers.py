"""Other forms of the files of mixtures of experts, and the settings that are refused."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pyllama.errors import LlamaError, UnsupportedError
from pyllama.ggml import GgufFile, constant
from tests.support import architectures, engine
from tests.support.architectures import CASES, EXACT, ROWS, TOKENS


def assert_recorded_logits(path, name):
    error = engine.relative_error(engine.logits_of(path, TOKENS, **EXACT)[ROWS], architectures.recorded(name)[1])
    assert error < CASES[name].tolerance


def with_keys(folder, name, keys):
    path = architectures.gguf(folder, name)
    arch = GgufFile(path).metadata["general.architecture"]
    return engine.rewrite(path, folder / "other.gguf", {f"{arch}.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {"expert_layers": None}) for name in ("step35", "mimo2", "hy_v3")),
        ("laguna", {"attention.gate_per_element": None, "attention.sliding_window_pattern": None}),
        ("laguna-m", {"attention.gate_per_element": None}),
        ("grok", {"residual_moe": None}),
        ("afmoe", {"attention.rope_pattern": None, "attention.sliding_window_pattern": None}),
        (
            "llama4",
            {"attention.rope_pattern": None, "attention.sliding_window_pattern": None, "attention.qk_norm": None},
        ),
        ("maple", {"feed_forward_length": None}),
        ("deepseek2-ocr", {"rope.dimension_count": 0}),
    ],
)
def test_the_keys_of_llama_cpps_converter_are_enough(tmp_path, name, keys):
    assert_recorded_logits(with_keys(tmp_path, name, keys), name)


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("grok", "post_ffw_norm.weight", "layer_output_norm.weight"),
        ("hy_v3", "exp_probs_b", "exp_probs_b.bias"),
        ("k2-horizon", "attn_q_norm.weight", "attn_q_norm.weight"),
    ],
)
def test_a_vector_may_be_flat_or_have_its_other_name(tmp_path, name, usual, other):
    path = architectures.gguf(tmp_path, name)
    flat = constant(GgufFile(path).tensors[f"blk.1.{usual}"].numpy().ravel())
    tensors = {f"blk.1.{usual}": None} | {f"blk.1.{other}": flat}
    assert_recorded_logits(engine.rewrite(path, tmp_path / "other.gguf", tensors=tensors), name)


def test_llama4_may_have_a_module_for_each_expert(tmp_path):
    folder = architectures.write_checkpoint(tmp_path / "llama4", "llama4", architectures.recorded("llama4")[0])
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        module, _, kind = name.rpartition(".")
        parts = kind.split("_")[:-1]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, np.split(matrix.T, len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}_proj.weight"] = rows.copy()
    save_file(tensors, folder / "model.safetensors")
    assert_recorded_logits(architectures.converted(folder), "llama4")


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("maple", "swiglu_clamp_exp", np.ones(1, np.float32), "a limit for each layer"),
        ("maple", "expert_gating_func", 5, "expert_gating_func is 5"),
        ("arctic", "expert_used_count", np.array([1, 2], np.int32), "differs between layers"),
        ("grovemoe", "experts_per_group", 4, "groups of 4"),
        ("k2-horizon", "attention.group_norm_groups", 5, "does not divide"),
        ("k2-horizon", "attention.value_expert_used_count", 6, "at most 5"),
        ("step35", "rope.dimension_count", 30, "its half must be even"),
        ("beam", "attention.temperature_scale", 1e30, "between -1 and 1"),
        ("muse-spark", "post_norm_epsilon", -1.0, "cannot be negative"),
    ],
)
def test_a_damaged_key_is_refused(tmp_path, name, key, value, cause):
    with pytest.raises(LlamaError, match=cause):
        engine.load(with_keys(tmp_path, name, {key: value}))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("ernie4_5-moe", "moe_layer_end_index", 0),
        ("hunyuan-moe", "moe_topk", [2, 3]),
        ("step35", "partial_rotary_factors", [1.0, 1.0]),
        ("cohere2moe", "shared_expert_combination_strategy", "sum"),
        ("laguna", "moe_router_logit_softcapping", 30.0),
        ("flint", "mlp_only_layers", [1]),
        ("beam", "mlp_layer_types", ["sparse", "dense"]),
        ("muse-spark", "layer_rope_theta", [500.0, 500.0]),
        ("deepseek2-ocr", "topk_method", "group_limited_greedy"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(tmp_path, name, setting, value):
    folder = architectures.write_checkpoint(tmp_path / name, name, architectures.recorded(name)[0])
    config = copy.deepcopy(CASES[name].config)
    config.get("text_config", config)[setting] = value
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=setting):
        architectures.converted(folder)
