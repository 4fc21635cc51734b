"""Converted vocabularies against Hugging Face's tokenizers, and against llama.cpp's converter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tokenizers

from pyllama.ggml import GgufFile
from tests.conformance import oracles
from tests.support import hf_tokenizers, probes
from tests.support.engine import public_data

MINILM, T5, XLM = "sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small", "FacebookAI/xlm-roberta-base"
CASED = "google-bert/bert-base-multilingual-cased"


def checkpoint(folder, name, without=()):
    """The tokenizer's files alone."""
    patterns = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
    source = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    files = {
        path.name: path.read_bytes() for each in patterns for path in source.glob(each) if path.name not in without
    }
    return hf_tokenizers.write(folder, files, json.loads(files["config.json"])["vocab_size"])


def real_texts():
    public = [text for text, _ in probes.public_cases(public_data("vocab/ggml-vocab-gpt-2.gguf"))]
    return [*public, *public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8").split("\n")]


@pytest.mark.parametrize("name", hf_tokenizers.ALL)
def test_each_form_tokenizes_as_it_did(tmp_path, name):
    content = hf_tokenizers.ALL[name]()
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, {"tokenizer.json": content}))
    original = tokenizers.Tokenizer.from_str(json.dumps(content))
    for text in sorted(hf_tokenizers.texts(500, name == "unigram"), key=len):
        assert vocab.tokenize(text, True, True) == original.encode(text).ids, ascii(text)


@pytest.mark.parametrize("without", [(), ("tokenizer.json",)], ids=["tokenizer.json", "older files"])
@pytest.mark.parametrize("name", [MINILM, CASED, T5, XLM])
def test_real_models_tokenize_as_in_transformers(tmp_path, name, without):
    vocab = hf_tokenizers.converted(checkpoint(tmp_path / "ours", name, without))
    original = oracles.transformers_tokenizer(checkpoint(tmp_path / "theirs", name))
    for text in [*real_texts(), *sorted(hf_tokenizers.texts(300, name in (T5, XLM)), key=len)]:
        assert vocab.tokenize(text, True, True) == original(text).input_ids, ascii(text)


@pytest.mark.parametrize("name", [MINILM, T5, XLM])
def test_the_keys_are_those_of_llama_cpps_converter(tmp_path, name):
    folder, source, target = checkpoint(tmp_path / "hf", name), oracles.llama_cpp_source(), tmp_path / "vocab.gguf"
    ours = hf_tokenizers.keys(folder)
    (folder / "model.safetensors").unlink()
    if name == XLM:  # the converter does not know its masked-LM class
        config = json.loads((folder / "config.json").read_text()) | {"architectures": ["XLMRobertaModel"]}
        (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--vocab-only", "--outfile", target]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source / "gguf-py")}, check=True)
    theirs = GgufFile(target).metadata
    used = theirs["tokenizer.ggml.token_type"] != 5  # it leaves out T5's sentinels, and XLM-RoBERTa's mask
    for key in (key for key in theirs if key.startswith("tokenizer.")):
        if key.endswith((".tokens", ".token_type")):
            np.testing.assert_array_equal(np.array(ours[key], object)[used], np.array(theirs[key], object)[used], key)
        elif key.endswith(".scores"):
            normal = theirs["tokenizer.ggml.token_type"] == 1
            np.testing.assert_array_equal(ours[key][normal], theirs[key][normal])
        elif not key.endswith((".pre", ".token_type_count")):  # the first is BPE's, and the second the architecture's
            assert np.asarray(ours[key]).tobytes() == np.asarray(theirs[key]).tobytes(), key
