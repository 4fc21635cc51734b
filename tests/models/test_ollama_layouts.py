"""A file in Ollama's layout computes what the usual file does. The layouts are those that Ollama's converters write."""

import base64
import re
from dataclasses import dataclass, field

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.model import core_model
from pyllama.core.loading.layout import Layout
from pyllama.errors import StateError
from pyllama.ggml import GgufFile, constant
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf
from pyllama.models.layouts.ollama import mend_ollama_layout
from tests.support import architectures, commands, corpus, embedders, engine
from tests.support.architectures import EXACT, TOKENS

VISION = {"vision.block_count": 1}
SECTIONS = np.array([3, 3, 2], np.int32)


@dataclass(frozen=True)
class Ollamas:
    case: str
    architecture: str = ""
    keys: dict = field(default_factory=dict)  # None removes one
    moved: dict = field(default_factory=dict)  # keys, from the usual name
    tensors: dict = field(default_factory=dict)  # new names, by a regular expression
    shared: dict = field(default_factory=dict)  # keys of both files


def _delta(case, **keys):
    layers = {"attention.head_count_kv": np.array([0, 2, 0, 2], np.uint32), "attention.recurrent_layers": None}
    return Ollamas(case, keys=layers | {"full_attention_interval": None} | keys, tensors={r"ssm_dt\.bias": "ssm_dt"})


LAYOUTS = {
    "qwen35": _delta("qwen35", **{"rope.dimension_sections": SECTIONS}),
    "qwen35moe": _delta("qwen35moe", feed_forward_length=0),
    "qwen3next": _delta("qwen3next"),
    "gemma3": Ollamas(
        "gemma3",
        keys=VISION | dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")),
        moved={"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"},
        shared={"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-6},
    ),
    "gemma3-text": Ollamas(
        "gemma3",
        keys={"attention.layer_norm_rms_epsilon": None},
        moved={"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"},
        shared={"attention.layer_norm_rms_epsilon": 1e-6},
    ),
    "gemma3-1b": Ollamas(
        "gemma3",
        moved={"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"},
        shared=dict.fromkeys(("rope.scaling.type", "rope.scaling.factor")),
    ),
    "gemma3n": Ollamas(
        "gemma3n",
        keys=dict.fromkeys(("attention.key_length", "attention.value_length")) | {"head_dim": 16},
        moved={"rope.freq_base_swa": "rope.freq_base_local"},
    ),
    "laguna": Ollamas(
        "laguna",
        moved={f"rope.{name}_swa": f"rope.swa.{name}" for name in ("freq_base", "dimension_count")},
        tensors={r"attn_gate\.": "attn_g."},
    ),
    "deepseekocr": Ollamas(
        "deepseek2-ocr",
        "deepseekocr",
        dict.fromkeys(("attention.layer_norm_rms_epsilon", "expert_feed_forward_length", "expert_shared_count")),
        shared={"attention.layer_norm_rms_epsilon": 1e-6},
    ),
    "gemma4": Ollamas("gemma4-experts", tensors={r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}),
    "gptoss": Ollamas(
        "gpt-oss",
        "gptoss",
        dict.fromkeys(("expert_feed_forward_length", "feed_forward_length", "rope.scaling.type")),
        tensors={"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"},
    ),
    "lfm2": Ollamas("lfm2", keys={"feed_forward_length": 12288}, tensors={"token_embd_norm": "output_norm"}),
    "olmo3": Ollamas("olmo3", "olmo3"),
    "mistral3": Ollamas(
        "mistral3",
        keys=VISION,
        moved={f"rope.scaling.yarn_beta_{speed}": f"rope.scaling.beta_{speed}" for speed in ("fast", "slow")}
        | {"attention.temperature_scale": "rope.scaling_beta"}
        | {"rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim"},
    ),
    "glm4moelite": Ollamas(
        "deepseek2-glm",
        "glm4moelite",
        {"attention.head_count_kv": 4},
        {
            f"attention.{part}_length{a}": f"attention.{part}_length{b}"
            for part in ("key", "value")
            for a, b in (("", "_mla"), ("_mla", ""))
        },
    ),
    "qwen25vl": Ollamas("qwen2vl", "qwen25vl", moved={"rope.dimension_sections": "rope.mrope_section"}),
    "qwen3vl": Ollamas(
        "qwen3vl",
        keys={"rope.dimension_sections": None, "n_deepstack_layers": None}
        | {"vision.deepstack_visual_indexes": np.array([0, 1], np.int32)},
    ),
    "nemotron_h_omni": Ollamas(
        "nemotron_h_moe",
        "nemotron_h_omni",
        {"moe_latent_size": None},
        tensors={"latent_down": "latent_in", "latent_up": "latent_out"},
    ),
}


def write_both(folder, layout):
    file = GgufFile(architectures.gguf(folder, layout.case))
    name = file.metadata["general.architecture"]
    shared = {f"{name}.{key}": value for key, value in layout.shared.items()}
    usual = GgufFile(engine.rewrite(file.path, folder / "usual.gguf", shared))
    own = {key.removeprefix(f"{name}."): value for key, value in usual.metadata.items() if key.startswith(f"{name}.")}
    own = {layout.moved.get(key, key): value for key, value in own.items()} | layout.keys
    keys = {key: value for key, value in usual.typed_keys.items() if not key.startswith(f"{name}.")}
    keys["general.architecture"] = name = layout.architecture or name
    keys |= {f"{name}.{key}": value for key, value in own.items() if value is not None}
    tensors = usual.tensors | dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), constant(np.ones((2, 32))))
    for old, new in layout.tensors.items():
        assert any(re.search(old, tensor) for tensor in tensors)
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    write_gguf(folder / "blob", keys, [PlannedTensor.copy_of(tensor, key) for key, tensor in tensors.items()])
    return usual.path, folder / "blob"


@pytest.mark.parametrize("name", LAYOUTS)
def test_logits_are_the_usual_files(tmp_path, name):
    usual, ollamas = (engine.logits_of(path, TOKENS, **EXACT) for path in write_both(tmp_path, LAYOUTS[name]))
    np.testing.assert_array_equal(ollamas, usual)


def test_tokens_without_an_embedding_are_dropped_and_listed_ends_are_kept(tmp_path):
    keys = GgufFile(blob := write_both(tmp_path, LAYOUTS["gemma3"])[1]).metadata
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    more = {"tokens": [*tokens, "<image_soft_token>"], "token_type": np.append(types, types[:1])}
    more["eos_token_ids"] = np.array([2, 106], np.int32)
    path = engine.rewrite(blob, tmp_path / "more", {f"tokenizer.ggml.{key}": value for key, value in more.items()})
    vocab = api.llama_model_get_vocab(model := engine.load(path))
    assert api.llama_vocab_n_tokens(vocab) == len(tokens)
    assert [api.llama_vocab_is_eog(vocab, token) for token in (105, 106)] == [False, True]
    assert api.llama_model_chat_template(model, None)


def test_embeddings_without_a_logit_are_dropped(tmp_path):
    file = GgufFile(usual := architectures.gguf(tmp_path, "mllama"))
    tokens, types = (file.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    more = {"tokenizer.ggml.tokens": [*tokens, "<|image|>"], "tokenizer.ggml.token_type": np.append(types, types[:1])}
    table = constant(np.pad(file.tensors["token_embd.weight"].numpy(), ((0, 8), (0, 0))))
    blob = engine.rewrite(usual, tmp_path / "blob", more, {"token_embd.weight": table, "v.class_embd": table})
    api.llama_model_save_to_file(engine.load(blob), copy := tmp_path / "copy.gguf")
    for path in (blob, copy):
        np.testing.assert_array_equal(*(engine.logits_of(one, TOKENS, **EXACT) for one in (path, usual)))


def test_gemma3n_keeps_the_tokens_that_have_per_layer_embeddings_and_writes_bytes(tmp_path):
    file, table = GgufFile(architectures.gguf(tmp_path, "gemma3n")), "per_layer_token_embd.weight"
    size = len(file.metadata["tokenizer.ggml.tokens"])
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {"tokens": [*texts, *map(str, range(len(texts), size))], "token_type": np.ones(size, np.int32)}
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"scores": np.zeros(size, np.float32)}).items()}
    path = engine.rewrite(file.path, tmp_path / "blob", keys, {table: constant(file.tensors[table].numpy()[:-2])})
    assert core_model(engine.load(path)).vocab.piece(3 + 0xF0, False) == b"\xf0"
    prompt = [token for token in TOKENS if token < size - 2]
    usual, ollamas = (engine.logits_of(one, prompt, **EXACT) for one in (file.path, path))
    np.testing.assert_array_equal(ollamas, usual[:, :-2])


def test_glm_ocr_has_its_gate_apart(tmp_path):
    file = GgufFile(architectures.gguf(tmp_path, "glm4"))
    usual = engine.rewrite(file.path, tmp_path / "usual.gguf", {"glm4.rope.dimension_sections": np.int32([2, 1, 1, 0])})
    keys = {key.replace("glm4.", "glmocr."): value for key, value in file.typed_keys.items()}
    keys |= {"general.architecture": "glmocr", "glmocr.rope.mrope_section": np.int32([2, 1, 1])}
    tensors = {
        name.replace("attn_output", "attn_out").replace("attention", "attn").replace("ffw", "ffn"): tensor
        for name, tensor in file.tensors.items()
    }
    for name in [name for name in tensors if "ffn_up" in name]:
        tensors[name.replace("up", "gate")], tensors[name] = map(constant, np.split(tensors[name].numpy(), 2))
    write_gguf(tmp_path / "blob", keys, [PlannedTensor.copy_of(tensor, key) for key, tensor in tensors.items()])
    found, expected = (engine.logits_of(path, TOKENS, **EXACT) for path in (tmp_path / "blob", usual))
    assert engine.relative_error(found, expected) < 1e-5


def test_embedding_gemma_is_filed_as_gemma3(tmp_path):
    file = GgufFile(embedders.gguf(tmp_path, "gemma-embedding"))
    stored = ("block_count", "context_length", "embedding_length", "feed_forward_length", "pooling_type", "attention.")
    own = {key.removeprefix("gemma-embedding."): value for key, value in file.typed_keys.items()}
    own = {key: value for key, value in own.items() if key.startswith((*stored, "rope."))}
    own = architectures.without(own, "attention.causal", "attention.sliding_window_pattern")
    keys = {key: value for key, value in file.typed_keys.items() if key.startswith("tokenizer.")}
    usual_keys = keys | {"general.architecture": "gemma-embedding"} | {f"gemma-embedding.{k}": own[k] for k in own}
    write_gguf(tmp_path / "usual", usual_keys, [PlannedTensor.copy_of(t, name) for name, t in file.tensors.items()])
    keys |= {"general.architecture": "gemma3"} | {f"gemma3.{key}": value for key, value in own.items()}
    names = {
        "dense_2.weight": "dense.0.weight",
        "dense_3.weight": "dense.1.weight",
        "output_norm.weight": "norm.weight",
    }
    write_gguf(tmp_path / "blob", keys, [PlannedTensor.copy_of(t, names.get(n, n)) for n, t in file.tensors.items()])
    found, expected = (Llama(tmp_path / name, embedding=True).embed("A short text.") for name in ("blob", "usual"))
    assert found == expected


def test_a_character_map_in_base64_is_decoded(tmp_path):
    key = "tokenizer.ggml.precompiled_charsmap"
    write_gguf(tmp_path / "blob", {"general.architecture": "bert", key: [*base64.b64encode(b"\0\1\xff").decode()]}, [])
    mend_ollama_layout(file := Layout(GgufFile(tmp_path / "blob"), {}))
    assert file.metadata[key].tolist() == [0, 1, 255]


@pytest.mark.parametrize("family", ["gptoss", "gpt-oss"])
def test_a_key_is_overridden_under_its_stored_name_or_its_usual_one(tmp_path, family):
    blob = write_both(tmp_path, LAYOUTS["gptoss"])[1]
    edited = engine.rewrite(blob, tmp_path / "edited", {"gptoss.attention.sliding_window": 3})
    override = api.llama_model_kv_override(key=f"{family}.attention.sliding_window", val_i64=3)
    logits = engine.decode_all(engine.context(engine.load(blob, kv_overrides=[override]), **EXACT), TOKENS)
    np.testing.assert_array_equal(logits, engine.logits_of(edited, TOKENS, **EXACT))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "gemma3.context_length", 8192),
        ("gemma3-1b", "gemma3.context_length", 131072),
        ("qwen35", "qwen35.attention.head_count_kv", 2),
    ],
)
def test_an_override_does_not_change_which_layout_a_file_is_taken_for(tmp_path, name, key, value):
    overrides = [api.llama_model_kv_override(key=key, val_i64=value)]
    models = (engine.load(path, kv_overrides=overrides) for path in write_both(tmp_path, LAYOUTS[name]))
    np.testing.assert_array_equal(*(engine.decode_all(engine.context(model, **EXACT), TOKENS) for model in models))


def test_gemma4s_tokenizer_is_known_by_the_files_own_keys(tmp_path):
    keys = {"general.architecture": "gemma4", "tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    write_gguf(tmp_path / "blob", keys, [])
    mend_ollama_layout(file := Layout(GgufFile(tmp_path / "blob"), {"tokenizer.ggml.pre": "default"}))
    assert file.metadata["tokenizer.ggml.model"] == "gemma4"


def test_importance_reaches_the_tensors_that_have_other_names(tmp_path):
    usual, blob = write_both(tmp_path, LAYOUTS["gptoss"])
    matrix, text = tmp_path / "imatrix.gguf", corpus.write_text(tmp_path)
    commands.output_here("llama-imatrix", "-m", blob, "-f", text, "-c", 64, "--chunks", 1, "-o", matrix)
    found = []
    for source, flags, name in [
        (blob, ("--imatrix", matrix), "attn_out"),
        (usual, ("--imatrix", matrix), "attn_output"),
        (usual, (), "attn_output"),
    ]:
        target = tmp_path / f"{len(found)}.gguf"
        commands.output_here("llama-quantize", "--pure", *flags, source, target, "Q4_0")
        found.append(GgufFile(target).tensors[f"blk.0.{name}.weight"].numpy().tolist())
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("length", [32768, 131072])
def test_state_from_before_a_file_was_mended_opens_with_the_same_rope(tmp_path, monkeypatch, length):
    blob = write_both(tmp_path, LAYOUTS["gemma3-1b"])[1]
    keys = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.local.freq_base": 10000.0}
    keys["gemma3.context_length"] = length
    blob = engine.rewrite(blob, tmp_path / "text", keys, dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight")))
    with monkeypatch.context() as patch:
        patch.setattr("pyllama.runtime.model.mend_ollama_layout", lambda file: None)
        engine.decode_all(before := engine.context(engine.load(blob)), TOKENS[:9])
    api.llama_state_save_file(before, tmp_path / "state", TOKENS[:9])
    with pytest.raises(StateError, match="other RoPE settings"):
        api.llama_state_load_file(engine.context(engine.load(blob)), tmp_path / "state")
    unscaled = api.LLAMA_ROPE_SCALING_TYPE_NONE
    after = engine.context(engine.load(blob), rope_freq_base=10000.0, rope_scaling_type=unscaled)
    assert api.llama_state_load_file(after, tmp_path / "state") == TOKENS[:9]
    np.testing.assert_array_equal(*(engine.decode_all(ctx, TOKENS[9:]) for ctx in (after, before)))


@pytest.mark.parametrize("case", sorted({layout.case for layout in LAYOUTS.values()}))
def test_a_usual_file_keeps_its_keys(tmp_path, case):
    path = architectures.gguf(tmp_path, case)
    np.testing.assert_equal(dict(core_model(engine.load(path)).metadata), dict(GgufFile(path).metadata))
