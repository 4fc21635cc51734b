"""The variants of the older dense models that one small case each does not show."""

import base64
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import include_api as api
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import GgufFile, constant
from pyllama.models import baichuan
from tests.support import architectures, engine, tiny
from tests.support.architectures import CASES, EXACT, ROWS, TOKENS


@pytest.fixture
def convert(tmp_path):
    """A case's file, after changes to its config.json (None removes a key) and to its checkpoint's tensors."""

    def run(name, edit=None, **changes):
        folder = architectures.write_checkpoint(tmp_path / name, name, architectures.recorded(name)[0])
        (folder / "config.json").write_text(json.dumps(CASES[name].config | changes))
        if edit:
            save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
        return architectures.converted(folder)

    return run


def assert_as_recorded(path, name):
    logits = engine.logits_of(path, TOKENS, **EXACT)[ROWS]
    assert engine.relative_error(logits, architectures.recorded(name)[1]) < CASES[name].tolerance


def tensors_of(path):
    return {name: tensor.numpy().copy() for name, tensor in GgufFile(path).tensors.items()}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("falcon-7b", {"num_kv_heads": 4}),  # as transformers saves it, though it has one
        (
            "falcon-40b",
            {"architectures": ["RWForCausalLM"], "n_head": 4, "n_head_kv": 2, "n_layer": 2}
            | dict.fromkeys(["num_attention_heads", "num_kv_heads", "num_hidden_layers", "new_decoder_architecture"]),
        ),
        ("gptneox", {"rotary_pct": None, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}),
        ("stablelm", {"partial_rotary_factor": None, "rope_pct": 0.5, "layer_norm_eps": None, "norm_eps": 1e-2}),
        ("qwen1", {"rms_norm_eps": None}),
        ("bloom", {"hidden_size": None, "n_embed": 96, "n_head": None, "num_attention_heads": 6}),
    ],
)
def test_other_spellings_of_a_config_mean_the_same(convert, name, changes):
    assert_as_recorded(convert(name, **changes), name)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("falcon-7b", {"alibi": True}, "alibi"),
        ("falcon-7b", {"parallel_attn": False}, "parallel_attn"),
        ("olmo2", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "'llama3' is not supported"),
        ("phi2", {"qk_layernorm": True}, "qk_layernorm"),
        ("gptneox", {"hidden_act": "mish"}, "hidden_act"),
        ("gptneox", {"hidden_act": ["gelu"]}, "hidden_act"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm"),
        ("mpt", {"attn_config": 3}, "attn_config must be an object"),
        ("openelm", {"num_kv_heads": [1, 2]}, "num_kv_heads must have a positive number for each of 3"),
        ("stablelm-12b", {"use_parallel_residual": False}, "no tensor model.layers.0.post_attention_layernorm"),
        ("bitnet", {"quantization_config": {"quant_method": "bitnet"}}, "no packed ternary weights"),
        ("bitnet", {"quantization_config": {"quant_method": "awq"}}, "already quantized.*awq"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(convert, name, changes, cause):
    with pytest.raises((UnsupportedError, ModelFileError), match=cause):
        convert(name, **changes)


def test_a_tied_checkpoint_keeps_its_output_bias(convert):
    tensors = tensors_of(convert("phi2", tie_word_embeddings=True))
    np.testing.assert_array_equal(tensors["output.weight"], tensors["token_embd.weight"])
    assert tensors["output.bias"].any()


def test_mpt_divides_its_activations_by_awqs_scales(convert):
    def scaled(tensors):
        scales = np.linspace(0.5, 2, 384, dtype=np.float32)
        tensors["transformer.blocks.1.ffn.down_proj.weight"] *= scales
        return tensors | {"transformer.blocks.1.ffn.act.scales": scales}

    assert_as_recorded(convert("mpt", scaled), "mpt")


def test_mpt_norms_all_its_query_heads_as_one(convert):
    """Neither oracle can run these norms. They undo a common factor and shift, but not one head's own."""

    def logits(factors, shift):
        def normed(tensors):
            attention = "transformer.blocks.0.attn"
            tensors[f"{attention}.Wqkv.weight"][:96] *= factors[:, None]
            tensors[f"{attention}.Wqkv.bias"][:96] = shift
            vector = np.linspace(0.5, 1.5, 96, dtype=np.float32)
            return tensors | {f"{attention}.{x}_ln.{part}": vector for x in "qk" for part in ("weight", "bias")}

        return engine.logits_of(convert("mpt-biased", normed), TOKENS, **EXACT)

    plain = logits(np.ones(96), 0)
    assert engine.relative_error(logits(np.full(96, 3.0), 2), plain) < 1e-4
    assert engine.relative_error(logits(np.repeat([3.0, 1.0], [16, 80]), 0), plain) > 1e-2


def test_older_bitnet_files_have_their_scales_apart(convert, tmp_path):
    path, changed = convert("bitnet-reproduced"), {}
    for name, values in tensors_of(path).items():
        if name.startswith("blk") and values.ndim == 2:
            changed[name] = constant(np.sign(values))
            changed[name.replace("weight", "scale")] = constant(values.max().reshape(1))
    assert_as_recorded(engine.rewrite(path, tmp_path / "old.gguf", tensors=changed), "bitnet-reproduced")


def test_bitnet_master_weights_become_ternary(convert):
    master = tensors_of(convert("bitnet"))["blk.0.ffn_up.weight"]
    online = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    rounded, size = tensors_of(convert("bitnet", quantization_config=online))["blk.0.ffn_up.weight"], abs(master).mean()
    np.testing.assert_allclose(rounded, np.sign(master) * (abs(master) > size / 2) * size, 1e-5)


def test_baichuans_packed_matrix_means_what_llamas_three_do(convert):
    """llama.cpp's converter cannot write Baichuan, so this checks ours against transformers' Llama."""

    def packed(tensors):
        for layer in range(2):
            q, k, v = (tensors.pop(f"model.layers.{layer}.self_attn.{part}_proj.weight") for part in "qkv")
            k, v = (np.repeat(shared.reshape(2, 16, 64), 2, axis=0).reshape(64, 64) for shared in (k, v))
            tensors[f"model.layers.{layer}.self_attn.W_pack.weight"] = np.concatenate([q, k, v])
        return tensors

    assert_as_recorded(convert("llama", packed, architectures=["BaichuanForCausalLM"], num_key_value_heads=4), "llama")


def test_baichuan_2_has_output_rows_of_length_one(convert, monkeypatch):
    first = tensors_of(convert("baichuan-7b"))["output.weight"]
    monkeypatch.setattr(baichuan, "_SECOND_VOCABULARY", tiny.N_VOCAB)
    second = tensors_of(convert("baichuan-7b"))["output.weight"]
    np.testing.assert_allclose(second * np.linalg.norm(first, axis=1, keepdims=True), first, 1e-5)


def test_qwens_ranks_become_merges_and_its_special_tokens_follow(tmp_path):
    folder = architectures.write_checkpoint(tmp_path / "qwen", "qwen1", architectures.recorded("qwen1")[0])
    for file in folder.glob("tokenizer*"):
        file.unlink()
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b"th", b" the", b"12", "é".encode()]
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(tokens))
    (folder / "qwen.tiktoken").write_text("".join(lines))
    path = architectures.converted(folder)
    assert GgufFile(path).metadata["tokenizer.ggml.merges"] == ["h e", "Ġ t", "t h", "Ġt he", "1 2", "Ã ©"]
    vocab = engine.load_vocab(path)
    assert api.llama_tokenize(vocab, "the the12e\u0301<|im_end|>", True, True) == [116, 256, 259, 49, 50, 261, 264]
    assert api.llama_vocab_eos(vocab) == 262
