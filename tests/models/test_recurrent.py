"""The older files and other checkpoints of recurrent models, and what they refuse."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import include_api as api
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import GgufFile, constant
from tests.support import architectures, engine
from tests.support.architectures import CASES, EXACT, ROWS, TOKENS


def checkpoint(folder, name, **changes):
    architectures.write_checkpoint(folder / name, name, architectures.recorded(name)[0])
    (folder / name / "config.json").write_text(json.dumps(CASES[name].config | changes))
    return folder / name


def assert_gives_the_recorded_logits(path, name):
    logits = engine.logits_of(path, TOKENS, **EXACT)[ROWS]
    assert engine.relative_error(logits, architectures.recorded(name)[1]) < 1e-4


def test_an_early_rwkv6_file_has_its_shares_apart_and_with_three_axes(tmp_path):
    path, changes = architectures.converted(checkpoint(tmp_path, "rwkv6")), {}
    for name, tensor in GgufFile(path).tensors.items():
        if "fused" in name:
            changes[name] = None
            changes |= {name.replace("fused", p): constant(row) for p, row in zip("wkvrg", tensor.numpy(), strict=True)}
        elif "lerp" in name:
            changes[name] = constant(tensor.numpy().reshape(1, 1, -1))
    assert_gives_the_recorded_logits(engine.rewrite(path, tmp_path / "early.gguf", tensors=changes), "rwkv6")


def test_an_early_rwkv7_checkpoint_has_its_shares_joined(tmp_path):
    folder = checkpoint(tmp_path, "rwkv7")
    tensors = load_file(folder / "model.safetensors")
    for stem in (f"model.layers.{layer}.attn.x_" for layer in range(3)):
        tensors[f"{stem}x"] = np.stack([tensors.pop(stem + part).ravel() for part in "rwkvag"])
    save_file(tensors, folder / "model.safetensors")
    assert_gives_the_recorded_logits(architectures.converted(folder), "rwkv7")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1]}),
        ("mamba2", {"time_step_limit": [0.0, float("inf")]}),
        ("mamba2", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}),
        ("granitehybrid", {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}),
        ("nemotron_h", {"head_dim": None, "attention_head_dim": 32}),
        ("nemotron_h", {"hybrid_override_pattern": None, "layers_block_type": ["mamba", "mlp", "attention", "mamba"]}),
    ],
)
def test_other_spellings_of_a_config_mean_the_same(tmp_path, name, changes):
    assert_gives_the_recorded_logits(architectures.converted(checkpoint(tmp_path, name, **changes)), name)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mamba2", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("mamba2", {"n_groups": 3}, "4 heads in 3 groups"),
        ("lfm2", {"layer_types": ["conv"]}, "layer_types must give the kind of each layer"),
        ("granitehybrid", {"layer_types": ["mamba", "sliding_attention", "mamba"]}, "sliding_attention"),
        ("nemotron_h", {"hybrid_override_pattern": "M-*E"}, "both with experts and without"),
        ("lfm2", {"layer_types": None, "full_attn_idxs": 1}, "full_attn_idxs must list"),
        ("bamba", {"attn_layer_indices": 1}, "attn_layer_indices must list"),
        ("jamba", {"num_hidden_layers": 2**40}, "num_hidden_layers may be at most"),
        ("rwkv7", {"attn": {"layers": [1]}}, "attn"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, name, changes, named):
    with pytest.raises((ModelFileError, UnsupportedError), match=named):
        architectures.converted(checkpoint(tmp_path, name, **changes))


def test_a_jamba_layer_needs_all_of_one_kind_of_feed_forward_block(tmp_path):
    path = architectures.converted(checkpoint(tmp_path, "jamba"))
    for name in ("blk.0.ffn_up_exps.weight", "blk.1.ffn_up.weight"):
        with pytest.raises(ModelFileError, match=f"{name} is missing"):
            engine.load(engine.rewrite(path, tmp_path / f"{name}.gguf", tensors={name: None}))


def test_the_world_vocabulary_is_converted(tmp_path):
    folder = checkpoint(tmp_path, "rwkv7")
    lines = [r"1 '\x00' 1", r"2 b'\xff' 1", """3 "' a" 3""", r"4 '\n\n' 2", "5 'é' 2", r"6 '\\' 1", "7 '\u2028' 3"]
    (folder / "rwkv_vocab_v20230424.txt").write_bytes("\r\n".join([*lines, ""]).encode())
    vocab = engine.load_vocab(architectures.converted(folder))
    text = b"\0\xff' a\n\n" + "é\\\u2028".encode()
    assert api.llama_tokenize(vocab, text, True, False) == [1, 2, 3, 4, 5, 6, 7]
    assert (api.llama_vocab_eos(vocab), api.llama_vocab_eot(vocab), api.llama_vocab_n_tokens(vocab)) == (0, 4, 277)

    (folder / "rwkv_vocab_v20230424.txt").write_text("1 'a' 1\n2 'b' 5\n")
    with pytest.raises(ModelFileError, match="line 2 of"):
        architectures.converted(folder)
