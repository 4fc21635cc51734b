"""llama.cpp (through llama-cpp-python) and transformers, as sources of expected values."""

import ctypes
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import torch
import transformers

from pyllama.common.hub.repository import Repository


@cache
def checkpoint_folder(name):
    repository = Repository(name)
    return repository.download_checkpoint(repository.files())


def transformers_logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def transformers_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def llama_cpp_logits(path, tokens, **options):
    from_file = dict.fromkeys(("yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"), -1.0)  # Llama has its own
    model = llama_cpp.Llama(str(path), logits_all=True, verbose=False, **from_file | options)
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


class LlamaCppVocab:
    def __init__(self, path):
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        self.vocab = llama_cpp.llama_model_get_vocab(llama_cpp.llama_model_load_from_file(os.fsencode(path), params))

    def tokenize(self, text, add_special=False, parse_special=False):
        data = text.encode()
        tokens = (llama_cpp.llama_token * (len(data) + 8))()
        count = llama_cpp.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), add_special, parse_special)
        return tokens[:count]

    def detokenize(self, tokens, remove_special, unparse_special):
        array, text = (llama_cpp.llama_token * len(tokens))(*tokens), ctypes.create_string_buffer(1 << 16)
        size = llama_cpp.llama_detokenize(
            self.vocab, array, len(tokens), text, 1 << 16, remove_special, unparse_special
        )
        return text.raw[:size]

    def describe(self, token):
        text = ctypes.create_string_buffer(1024)
        size = llama_cpp.llama_token_to_piece(self.vocab, token, text, len(text), 0, False)
        return text.raw[:size], llama_cpp.llama_vocab_is_eog(self.vocab, token)


def llama_cpp_sampler(steps, logits, history):
    """A function that applies the chain to `logits`, giving the ids and logits left and the id picked."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for name, *arguments in steps:
        arguments = [len(logits), *arguments] if name == "penalties" else arguments  # newer than build 9222
        llama_cpp.llama_sampler_chain_add(chain, getattr(llama_cpp, f"llama_sampler_init_{name}")(*arguments))
    for token in history:
        llama_cpp.llama_sampler_accept(chain, token)

    def apply():
        data = (llama_cpp.llama_token_data * len(logits))(*((at, logit, 0) for at, logit in enumerate(logits)))
        array = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
        llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
        left = array.data[: array.size]
        return [each.id for each in left], [each.logit for each in left], left[array.selected].id

    return apply


def llama_cpp_quantize(source, target, type_name):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{type_name}")
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)) == 0
    return target


def llama_cpp_source():
    if not os.environ.get("LLAMA_CPP_SOURCE"):
        pytest.skip("LLAMA_CPP_SOURCE does not name a llama.cpp source folder")
    return Path(os.environ["LLAMA_CPP_SOURCE"])


def llama_cpp_convert(folder, target, type_name, *flags):
    source = llama_cpp_source()
    command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", type_name, "--outfile", target]
    command += flags
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source / "gguf-py")}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return target


def llama_cpp_tool(name, *arguments):
    """Runs a program of llama.cpp build 9222."""
    if not os.environ.get("LLAMA_CPP_TOOLS"):
        pytest.skip("LLAMA_CPP_TOOLS does not name a folder of llama.cpp's programs")
    command = [Path(os.environ["LLAMA_CPP_TOOLS"], name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def llama_cpp_types(arguments):
    """Each tensor's type in a dry run of llama-quantize, and whether that needs an importance matrix; or None."""
    done = llama_cpp_tool("llama-quantize", *arguments)
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+), .*?(?:\((\w+)\))?$", done.stderr, re.MULTILINE)
    types = {name: (new or old).upper() for name, old, new in lines}
    return None if done.returncode else (types, "will require an imatrix" in done.stderr)


def _ggml(name, *arguments):
    function = getattr(llama_cpp.llama_cpp._lib, name)
    function(*(ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments))


def ggml_encode(values, type, importance):
    out = np.zeros((len(values), type.nbytes(values.shape[1])), np.uint8)
    _ggml("ggml_quantize_chunk", int(type), values, out, *map(ctypes.c_int64, (0, *values.shape)), importance)
    return out


def ggml_decode(data, type):
    out = np.zeros((len(data), data.shape[1] // type.block_bytes * type.block_size), np.float32)
    _ggml(f"dequantize_row_{type.name.lower().replace('_k', '_K')}", data, out, ctypes.c_int64(out.size))
    return out
