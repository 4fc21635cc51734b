"""Whatever is wrong with a checkpoint's files, conversion refuses it or makes a file that runs or is refused."""

import base64
import io
import json
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.convert.hf.converter import convert
from pyllama.convert.hf.peft import PeftAdapter, base_architecture
from pyllama.convert.hf.projector import projector_source
from pyllama.convert.json_files import parse_json
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.tokenizer.rwkv_vocabulary import WORLD_FILE
from pyllama.errors import LlamaError, ModelFileError
from pyllama.ggml import GgmlType, GgufFile
from pyllama.ggml.gguf.writer import PlannedFile
from tests.support import (
    architectures,
    damage,
    embedders,
    encoder_models,
    engine,
    hf_tokenizers,
    packed,
    probes,
    projectors,
    tiny,
    tiny_adapters,
    tiny_encoders,
)
from tests.support.fuzzing import accepts, refusable

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def writer_of(cases):
    return lambda folder, name: cases.write_checkpoint(folder, name, cases.recorded(name)[0])


WRITERS = {
    **dict.fromkeys(architectures.CHECKPOINTS, writer_of(architectures)),
    **dict.fromkeys(encoder_models.CONFIGS, encoder_models.write_checkpoint),
    **dict.fromkeys(embedders.CONFIGS, embedders.write_checkpoint),
    **dict.fromkeys(tiny_encoders.CONFIGS, tiny_encoders.write_checkpoint),
    **dict.fromkeys(packed.METHODS, lambda folder, name: packed.write_twins(folder, name)[0]),
}
SETTINGS = {
    "bos_token": {"content": "<s>"},
    "eos_token": "</s>",
    "add_bos_token": True,
    "extra_ids": 2,
    "added_tokens_decoder": {"1": {"content": "<s>", "special": True, "lstrip": False}},
    "chat_template": [{"name": "default", "template": "a"}],
}
BESIDE = {"tokenizer_config.json": SETTINGS, "generation_config.json": {"eos_token_id": [2, 3]}}
BESIDE |= {"added_tokens.json": {"<added>": 7}}


def sentencepiece_model(**options):
    proto, sentences = io.BytesIO(), iter([probes.PROSE])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=proto, normalization_rule_name="identity", minloglevel=2, **options
    )
    return proto.getvalue()


def world_file():
    pieces = [*(bytes([byte]) for byte in range(256)), "' a", "\n\n"]
    return "".join(f"{token} {piece!r} {len(piece)}\n" for token, piece in enumerate(pieces, 1)).encode()


def tiktoken_file():
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b" the"]
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


OTHER_VOCABULARIES = {
    "spiece.model": lambda: sentencepiece_model(vocab_size=45),
    "sentencepiece.bpe.model": lambda: sentencepiece_model(vocab_size=45),
    "tokenizer.model": lambda: sentencepiece_model(vocab_size=300, model_type="bpe", byte_fallback=True),
    "qwen.tiktoken": tiktoken_file,
    "hy.tiktoken": tiktoken_file,
    "merges.txt": lambda: "\n".join(["#version: 0.2", *tiny.MERGES]).encode(),
    "vocab.txt": lambda: "\n".join(tiny_encoders.WORDS).encode(),
    WORLD_FILE: world_file,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda write, name: write(tmp_path_factory.mktemp("sound") / "hf", name))


@contextmanager
def damaged(path, edit):
    """Any refusal will do."""
    sound = path.read_bytes()
    damage.replace(path, edit(sound))
    try:
        with refusable(LlamaError):
            yield
    finally:
        damage.replace(path, sound)


def in_json(edit):
    return lambda data: json.dumps(edit(json.loads(data))).encode()


def convert_and_load(folder):
    convert(folder, folder.with_suffix(".gguf"), RECIPES["F32"], "damaged")
    return engine.load(folder.with_suffix(".gguf"))


def convert_and_run(folder, name):
    ctx = engine.context(convert_and_load(folder), n_ctx=64)
    if name in encoder_models.CONFIGS | tiny_encoders.CONFIGS | embedders.CONFIGS:
        encoder_models.encode(ctx, [5, 6])
    else:
        assert np.isfinite(engine.decode_all(ctx, [5, 6])).all()


def convert_and_tokenize(folder):
    keys = hf_tokenizers.keys(folder)
    assert PlannedFile(keys, []).nbytes
    vocab = hf_tokenizers.Vocab(hf_tokenizers.Metadata(keys))
    tokens = vocab.tokenize("<s> the café, 12 🦙", True, True)
    assert all(0 <= token < len(vocab.texts) for token in tokens)
    vocab.detokenize(tokens, False, True)


@accepts(0.1)
@settings(max_examples=80)
@given(st.sampled_from(list(WRITERS)), damage.to_json)
def test_a_damaged_config(written, name, edit):
    folder = written(WRITERS[name], name)
    with damaged(folder / "config.json", in_json(edit)):
        convert_and_run(folder, name)


def projector_checkpoint(folder, name):
    return writer_of(projectors)(folder, name)


@accepts(0.1)
@settings(max_examples=80)
@given(st.sampled_from(list(projectors.CASES)), st.sampled_from(["config", "preprocessor_config"]), damage.to_json)
def test_a_damaged_config_of_a_projector(written, name, file, edit):
    folder = written(projector_checkpoint, name)
    with damaged(max(folder.rglob(f"{file}.json"), key=lambda path: path.parent == folder), in_json(edit)):
        assert PlannedFile(projector_source(folder, name).keys, []).nbytes


def with_tokenizer_json(folder, name):
    return hf_tokenizers.write(folder, {"tokenizer.json": hf_tokenizers.ALL[name]()} | BESIDE)


@accepts(0.1)
@settings(max_examples=80)
@given(st.sampled_from(list(hf_tokenizers.ALL)), st.sampled_from([*["tokenizer.json"] * 3, *BESIDE]), damage.to_json)
def test_a_damaged_tokenizer(written, name, file, edit):
    folder = written(with_tokenizer_json, name)
    with damaged(folder / file, in_json(edit)):
        convert_and_tokenize(folder)


def with_other_vocabulary(folder, name):
    files = {"vocab.json": tiny.tokenizer_json()["model"]["vocab"]} if name == "merges.txt" else {}
    return hf_tokenizers.write(folder, files | BESIDE | {name: OTHER_VOCABULARIES[name]()}, 500)


@accepts(0.1)
@settings(max_examples=80)
@given(st.sampled_from(list(OTHER_VOCABULARIES)), damage.to_bytes, damage.to_json, st.booleans())
def test_a_damaged_vocabulary_of_another_form(written, name, edit, edit_settings, in_settings):
    folder = written(with_other_vocabulary, name)
    with (
        damaged(folder / "tokenizer_config.json", in_json(edit_settings))
        if in_settings
        else damaged(folder / name, edit)
    ):
        convert_and_tokenize(folder)


def with_index(folder, name):
    tiny_encoders.write_checkpoint(
        folder, name, files={"model.safetensors.index.json": {"weight_map": {"a": "model.safetensors"}}}
    )
    return folder


@accepts(0.05)
@settings(max_examples=80)
@given(st.sampled_from(["modules.json", "1_Pooling/config.json", "model.safetensors.index.json"]), damage.to_json)
def test_a_damaged_list_of_modules_or_shards(written, file, edit):
    folder = written(with_index, "bert")
    with damaged(folder / file, in_json(edit)):
        convert_and_run(folder, "bert")


def with_adapter(folder, name):
    tiny_adapters.write_peft(folder / "peft", name, config={"alora_invocation_tokens": [5], "use_dora": False})
    return tiny.write_checkpoint(folder, tiny_adapters.LORAS[name][0])


@accepts(0.1)
@settings(max_examples=80)
@given(st.sampled_from(["patterns", "gpt2"]), st.sampled_from(["config", "peft/adapter_config"]), damage.to_json)
def test_a_damaged_config_of_an_adapter_or_its_base(written, name, file, edit):
    folder = written(with_adapter, name)
    with damaged(folder / f"{file}.json", in_json(edit)):
        PeftAdapter(folder / "peft").convert(base_architecture(folder), folder / "a.gguf", GgmlType.F32, name)
        tensors = GgufFile(folder / "a.gguf").tensors
        assert tensors
        assert set(tensors) == {tensor[:-1] + half for tensor in tensors for half in "ab"}


@pytest.mark.parametrize("name", OTHER_VOCABULARIES)
def test_the_sound_vocabularies_convert(written, name):
    convert_and_tokenize(written(with_other_vocabulary, name))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 65 + "]" * 65, "limit is 64 levels"),
        ('{"a":' * 10**6, "limit is 64 levels"),
        ("9" * 5000, "not valid JSON"),
    ],
    ids=["just too deep", "far too deep", "endless number"],
)
def test_json_has_limits(tmp_path, text, cause):
    assert parse_json(damage.replace(tmp_path / "a.json", b"[" * 64 + b"]" * 64))
    with pytest.raises(ModelFileError, match=cause):
        parse_json(damage.replace(tmp_path / "a.json", text.encode()))


def test_a_shard_whose_name_no_file_can_have_is_refused(tmp_path):
    folder = with_index(tmp_path / "hf", "bert")
    (folder / "model.safetensors.index.json").write_text(r'{"weight_map": {"a": "\ud800"}}')
    with pytest.raises(ModelFileError, match="is missing"):
        convert_and_load(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("openelm", {"model_dim": 2**31 - 1}),
        ("gemma4", {"intermediate_size": 2**30, "use_double_wide_mlp": True}),
        ("gemma4-experts", {"num_key_value_heads": 2**31}),
    ],
)
def test_a_size_that_a_key_cannot_hold_is_refused(tmp_path, name, changes):
    folder = WRITERS[name](tmp_path / "hf", name)
    damage.replace(folder / "config.json", json.dumps(architectures.CASES[name].config | changes).encode())
    with pytest.raises(ModelFileError, match="out of bounds for int32"):
        convert_and_load(folder)


def test_a_token_that_is_no_string_is_refused(tmp_path):
    tokenizer = hf_tokenizers.unigram()
    tokenizer["model"]["vocab"][10][0] = None
    with pytest.raises(ModelFileError, match=r"token 10 in .* must be a string"):
        convert_and_tokenize(hf_tokenizers.write(tmp_path / "hf", {"tokenizer.json": tokenizer}))


def test_an_infinite_count_in_a_tokenizer_is_refused(tmp_path):
    tokenizer = hf_tokenizers.ALL["uncased"]()
    tokenizer["model"]["max_input_chars_per_word"] = float("inf")
    with pytest.raises(ModelFileError, match="infinity"):
        convert_and_tokenize(hf_tokenizers.write(tmp_path / "hf", {"tokenizer.json": tokenizer}))


def test_half_a_surrogate_pair_is_refused(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "hf")
    (folder / "tokenizer_config.json").write_text(r'{"chat_template": "\ud800"}')
    with pytest.raises(ModelFileError, match="half of a surrogate pair"):
        convert_and_load(folder)


@pytest.mark.parametrize(
    ("write", "name", "file", "key"),
    [
        (with_other_vocabulary, "spiece.model", "tokenizer_config.json", "extra_ids"),
        (tiny_encoders.write_checkpoint, "bert-classes", "config.json", "num_labels"),
    ],
)
def test_a_count_that_would_fill_memory_is_refused(tmp_path, write, name, file, key):
    folder = write(tmp_path / "hf", name)
    edit = in_json(lambda sound: sound | {key: 2**16 + 1, "id2label": None})
    damage.replace(folder / file, edit((folder / file).read_bytes()))
    with pytest.raises(ModelFileError, match=f"{key} may be at most 65536"):
        (convert_and_tokenize if key == "extra_ids" else convert_and_load)(folder)
