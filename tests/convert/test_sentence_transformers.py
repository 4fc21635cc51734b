import json

import numpy as np
import pytest

from pyllama import Llama
from pyllama.common.hub.locate import local_model
from pyllama.errors import ContextFullError, ModelFileError, UnsupportedError
from pyllama.ggml import GgufFile
from tests.support import commands, tiny, tiny_encoders

SETTINGS = "sentence_bert_config.json"
TOKENIZER = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({SETTINGS: {"max_seq_length": 16}}, 16),
        ({"sentence_roberta_config.json": {"max_seq_length": 16}}, 16),
        ({SETTINGS: {"max_seq_length": 16}, "tokenizer_config.json": TOKENIZER | {"model_max_length": 8}}, 16),
        ({SETTINGS: {}, "tokenizer_config.json": TOKENIZER | {"model_max_length": 24}}, 24),
        ({"tokenizer_config.json": TOKENIZER | {"model_max_length": 10**30}}, 130),
        ({SETTINGS: {"max_seq_length": 4096}}, 130),
        ({"modules.json": None, "tokenizer_config.json": TOKENIZER | {"model_max_length": 24}}, 130),
    ],
)
def test_the_length_that_a_model_was_trained_on_is_its_context(tmp_path, files, length):
    file = GgufFile(tiny_encoders.gguf(tmp_path, files=files))
    assert file.metadata["bert.context_length"] == file.tensors["position_embd.weight"].shape[0] == length


@pytest.mark.parametrize("value", [0, -1, "many", 1.5, True, [16]])
def test_a_length_that_is_no_count_is_refused(tmp_path, value):
    with pytest.raises(ModelFileError, match=f"{SETTINGS}: the key max_seq_length"):
        tiny_encoders.gguf(tmp_path, files={SETTINGS: {"max_seq_length": value}})


def test_lower_casing_that_the_tokenizer_would_not_do_is_refused(tmp_path):
    files = {SETTINGS: {"do_lower_case": True}, "tokenizer_config.json": TOKENIZER | {"do_lower_case": False}}
    with pytest.raises(UnsupportedError, match="do_lower_case"):
        tiny_encoders.gguf(tmp_path, files=files)


def test_a_longer_text_is_refused_or_cut_when_asked(tmp_path):
    whole = tiny_encoders.gguf(tmp_path / "whole")
    path = tiny_encoders.gguf(tmp_path, files={SETTINGS: {"max_seq_length": 16}})
    text, expected = "one two " * 20, Llama(whole, embedding=True).embed("one two " * 7)
    llama = Llama(path, embedding=True)
    assert llama.embed(text, truncate=True) == llama.create_embedding(text, truncate=True)["data"][0]["embedding"]
    assert llama.embed(text, truncate=True) == expected
    with pytest.raises(ContextFullError, match="42 tokens, but the model has 16 positions"):
        llama.create_embedding(text)
    flags = ("-m", path, "-p", text, "--embd-normalize", -1, "--embd-output-format", "raw")
    assert "42 tokens" in commands.refusal("llama-embedding", *flags)
    found = commands.output("llama-embedding", *flags, "--truncate")
    np.testing.assert_allclose(np.array(found.split(), float), expected, atol=1e-6)


@pytest.mark.parametrize(("settings", "count"), [({"max_seq_length": 16}, 16), ({}, 1100)])
def test_that_length_also_holds_for_a_model_with_rope_in_a_larger_context(tmp_path, settings, count):
    folder = tiny.write_checkpoint(tmp_path / "llama", "llama")
    (folder / "1_Pooling").mkdir()
    files = {SETTINGS: settings, "modules.json": tiny_encoders.MODULES}
    for name, content in (files | {"1_Pooling/config.json": {"pooling_mode_lasttoken": True}}).items():
        (folder / name).write_text(json.dumps(content))
    assert Llama(local_model(folder), embedding=True, n_ctx=2048).embed([5] * 1100, return_count=True)[1] == count
