import io
import json
import os

import gguf
import ml_dtypes
import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import save_file

import include_api as api
from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.convert.hf.converter import convert
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.errors import LlamaError, OutputError
from pyllama.ggml import GgmlType, GgufFile
from tests.support import commands, engine, probes, tiny

SCORED = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc", "▁a"]


def converted(folder, type=GgmlType.F32):
    convert(folder, folder.parent / "out.gguf", RECIPES[type.name], "tiny")
    return (folder.parent / "out.gguf").read_bytes()


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "hf")


@pytest.mark.parametrize(("name", "error"), [("f32", 0), ("f16", 3e-4), ("bf16", 3e-3), ("q8_0", 8e-3)])
def test_the_gguf_package_reads_each_type(folder, tmp_path, name, error):
    assert commands.output_here("llama-convert", folder, "--outtype", name, "--outfile", tmp_path / "a.gguf") == ""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    up = tensors["blk.1.ffn_up.weight"]
    assert (up.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == (name.upper(), "F32")
    original = tiny.weights(tiny.CONFIGS["llama"])["model.layers.1.mlp.up_proj.weight"]
    assert engine.relative_error(gguf.quants.dequantize(up.data, up.tensor_type), original) <= error


def test_rows_that_fill_no_block_fall_back_to_f16(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.CONFIGS, "odd", tiny.CONFIGS["llama"] | {"intermediate_size": 50})
    tensors = GgufFile(engine.tiny_gguf(tmp_path, "odd", GgmlType.Q8_0)).tensors
    assert [tensors[f"blk.0.ffn_{name}.weight"].type.name for name in ("up", "down")] == ["Q8_0", "F16"]


def test_shards_of_bfloat16_convert_exactly(folder):
    rounded = {name: w.astype(ml_dtypes.bfloat16) for name, w in tiny.weights(tiny.CONFIGS["llama"]).items()}
    save_file({name: w.astype(np.float32) for name, w in rounded.items()}, folder / "model.safetensors")
    expected = converted(folder)
    homes = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(rounded)}
    for part in set(homes.values()):
        save_file({name: w for name, w in rounded.items() if homes[name] == part}, folder / part)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert converted(folder) == expected
    assert Checkpoint(folder).main_type() == GgmlType.BF16
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(LlamaError, match=r"part-1\.safetensors is missing"):
        converted(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_gives_the_same_file(folder, encoding):
    expected = converted(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert converted(folder) == expected


def test_a_whole_number_may_be_written_with_a_point(folder):
    expected = converted(folder)
    assert converted(tiny.write_checkpoint(folder, config={"max_position_embeddings": 1024.0})) == expected


def test_older_and_newer_layouts_give_the_same_model(folder, tmp_path):
    expected = engine.logits_of(engine.tiny_gguf(tmp_path, "llama-yarn"), tiny.TOKENS)
    rope = tiny.CONFIGS["llama-yarn"]["rope_scaling"] | {"rope_theta": 500}
    tiny.write_checkpoint(folder, config={"rope_theta": None, "rope_parameters": rope})
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(tiny.tokenizer_json()["model"]["vocab"]))
    (folder / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *tiny.MERGES, ""]).encode())
    (folder / "chat_template.jinja").write_text("newer")
    converted(folder)
    np.testing.assert_array_equal(engine.logits_of(tmp_path / "out.gguf", tiny.TOKENS), expected)
    metadata = GgufFile(tmp_path / "out.gguf").metadata
    assert (metadata["tokenizer.ggml.merges"], metadata["tokenizer.chat_template"]) == (tiny.MERGES, "newer")


def test_a_sentencepiece_model_tokenizes_as_it_did(folder):
    proto = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": tiny.N_VOCAB, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentences = iter(["the tea then the heat at ten"] * 5)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=proto, **options)
    tiny.write_checkpoint(folder, settings={"bos_token": "<s>", "eos_token": {"content": "</s>"}})
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    converted(folder)
    vocab, original = (
        engine.load_vocab(folder.parent / "out.gguf"),
        sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()),
    )
    for text in probes.TEXTS:
        assert api.llama_tokenize(vocab, text, True, False) == original.encode(text, add_bos=True)


def test_merges_stand_in_for_missing_scores(folder):
    model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "merges": [["b", "c"], ["a", "b"], ["▁", "a"]]}
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": model | {"vocab": {t: i for i, t in enumerate(SCORED)}}})
    )
    converted(folder)
    tokens = api.llama_tokenize(engine.load_vocab(folder.parent / "out.gguf"), "abc ab!", False, False)
    assert [SCORED[token] for token in tokens] == ["▁a", "bc", "▁", "ab", "<0x21>"]


def test_llama_3s_tokenizer_is_recognized(folder):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": tiny.CONTROL[0]}}, {"Sequence": {"id": "A"}}],
    }
    tokenizer = tiny.tokenizer_json() | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel", "use_regex": False}]},
        "post_processor": {"type": "Sequence", "processors": [{"type": "ByteLevel"}, template]},
    }
    tokenizer["model"]["ignore_merges"] = True
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    converted(folder)
    metadata = GgufFile(folder.parent / "out.gguf").metadata
    assert [metadata[f"tokenizer.ggml.{key}"] for key in ("pre", "add_bos_token", "add_eos_token")] == [
        "llama-bpe",
        True,
        False,
    ]
    split["pattern"]["Regex"] = "[a-z]+"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(api.UnsupportedError, match=r"\[a-z\]\+"):
        converted(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"config": {"architectures": ["AlpacaForCausalLM"]}}, "AlpacaForCausalLM"),
        ({"config": {"hidden_size": None}}, "config.json: the required key hidden_size"),
        ({"config": {"hidden_act": "relu"}}, "hidden_act is 'relu'"),
        ({"config": {"rope_scaling": {"type": "dynamic", "alpha": 2}}}, "'dynamic'"),
        ({"config": {"rope_theta": 1e40}}, "rope_theta must be a finite number"),
        ({"config": {"rope_theta": 10**400}}, "rope_theta must be a finite number"),
        ({"name": "gpt2", "config": {"n_embd": 2**63}}, "n_inner must be an integer of at most 64 bits"),
        ({"settings": {"added_tokens_decoder": {"-1": {"content": "a"}}}}, "the id -1"),
        ({"config": {"hidden_size": 2**64}}, "hidden_size must be an integer of at most 64 bits"),
        ({"config": {"rope_scaling": {"type": "llama3", "factor": 0}}}, "factor"),
        ({"config": {"quantization_config": {}}}, "already quantized"),
        ({"config": {"intermediate_size": 64}}, "gate_proj.weight has shape"),
        ({"config": {"vocab_size": 10**9}}, "vocab_size"),
        ({"edit": lambda w: w.pop("model.norm.weight")}, "no tensor model.norm.weight"),
        ({"edit": lambda w: w.pop("lm_head.weight")}, "no lm_head.weight"),
        ({"edit": lambda w: w.update(extra=np.ones(1, np.float32))}, "such as extra"),
        ({"edit": lambda w: w["lm_head.weight"].fill(np.nan)}, "output.weight holds NaN"),
        ({"edit": lambda w: w["lm_head.weight"].fill(1e6)}, "F16 cannot store"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_is_named_and_the_older_output_survives(tmp_path, changes, words):
    (tmp_path / "out.gguf").write_bytes(b"GGUF, older")
    with pytest.raises(LlamaError, match=words):
        converted(tiny.write_checkpoint(tmp_path / "hf", **changes), GgmlType.F16)
    assert {path.name for path in tmp_path.iterdir()} == {"hf", "out.gguf"}
    assert (tmp_path / "out.gguf").read_bytes() == b"GGUF, older"


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    assert name in commands.refusal_here("llama-convert", folder, "-o", folder.parent)


def test_the_output_cannot_be_an_input_or_nowhere(folder):
    with pytest.raises(OutputError, match="it is the input"):
        convert(folder, folder / "model.safetensors", RECIPES["F16"], "tiny")
    with pytest.raises(OutputError, match="cannot write"):
        convert(folder, folder / "no" / "out.gguf", RECIPES["F16"], "tiny")


def test_untidy_tokenizer_settings_that_real_models_have(folder, caplog):
    tiny.write_checkpoint(
        folder, config={"eos_token_id": [2, 0, 1]}, settings={"chat_template": {"default": "a", "rag": "b"}}
    )
    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": tiny.N_VOCAB}))
    converted(folder)
    model = engine.load(folder.parent / "out.gguf")
    assert "'<pad>'" in caplog.text
    assert api.llama_vocab_is_eog(api.llama_model_get_vocab(model), 1)
    assert [api.llama_model_chat_template(model, name) for name in (None, "rag")] == ["a", "b"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes here")
def test_only_a_regular_file_is_replaced(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in commands.refusal_here("llama-convert", folder, "-o", tmp_path / "pipe")
    assert "cannot write" in commands.refusal_here("llama-convert", folder, "-o", f"{tmp_path}/missing/")
    assert (tmp_path / "pipe").is_fifo()
