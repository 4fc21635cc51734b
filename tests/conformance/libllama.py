"""The library of llama.cpp build 9222, in a process of its own: llama-cpp-python loads a newer one of the same name."""

import ctypes
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.conformance.c_header import Header
from tests.support.sampler_cases import VOCAB, Left

_SCALARS = {"bool": c_bool, "float": c_float, "int32_t": c_int32, "int64_t": c_int64, "size_t": c_size_t}
_SCALARS |= {"int": c_int32, "llama_token": c_int32, "llama_pos": c_int32, "llama_seq_id": c_int32}
_SCALARS |= {"uint32_t": c_uint32, "void": None, "char *": c_char_p}
_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def _installed(path):
    if not os.environ.get("LLAMA_CPP_TOOLS"):
        pytest.skip("LLAMA_CPP_TOOLS does not name a folder of llama.cpp's programs")
    found = sorted(Path(os.environ["LLAMA_CPP_TOOLS"], "..").glob(path))
    if not found:
        pytest.skip(f"there is no {path} beside the folder that LLAMA_CPP_TOOLS names")
    return found[0]


@cache
def header():
    return Header(*(_installed(f"include/{name}.h") for name in ("llama", "mtmd", "mtmd-helper")))


@cache
def _process():
    _installed("lib/libllama.*")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def ask(question, *arguments):
    """Runs one of the functions below."""
    return _process().submit(question, *arguments).result()


@cache
def _c_type(name):
    if name in header().structs:
        members = [(member.name, _c_type(member.type)) for member in header().structs[name]]
        return type(name, (ctypes.Structure,), {"_fields_": members})
    return c_int32 if name.startswith("enum ") else _SCALARS.get(name, c_void_p)


def _call(name, *arguments):
    function, declared = getattr(_library(name.partition("_")[0]), name), header().functions[name]
    function.restype, function.argtypes = _c_type(declared.result), [_c_type(each.type) for each in declared.arguments]
    return function(*arguments)


@cache
def _library(name):
    return ctypes.CDLL(str(_installed(f"lib/lib{name}.*")))


@cache
def _vocab(path):
    params = _call("llama_model_default_params")
    params.vocab_only = True
    return _call("llama_model_get_vocab", _call("llama_model_load_from_file", os.fsencode(path), params))


def defaults(function):
    struct = _call(function)
    return {name: getattr(struct, name) for name, _ in struct._fields_}


def read_images(model_path, projector_path, text, images):
    """What mtmd makes of each chunk of a prompt, the next position, and the last logits."""
    _call("llama_backend_init")
    ctypes.CDLL(str(_installed("lib/libggml.*"))).ggml_backend_load_all()
    model = _call("llama_model_load_from_file", os.fsencode(model_path), _call("llama_model_default_params"))
    params, own = _call("llama_context_default_params"), _call("mtmd_context_params_default")
    params.n_threads = params.n_threads_batch = own.n_threads = 1
    own.warmup = False
    lctx = _call("llama_init_from_model", model, params)
    ctx, chunks = _call("mtmd_init_from_file", os.fsencode(projector_path), model, own), _call("mtmd_input_chunks_init")
    bitmaps = (c_void_p * len(images))(*(_call("mtmd_bitmap_init", *one.size, one.tobytes()) for one in images))
    given, count, n_past = _c_type("mtmd_input_text")(text.encode(), True, True), c_size_t(), c_int32()
    assert _call("mtmd_tokenize", ctx, chunks, ctypes.byref(given), bitmaps, len(bitmaps)) == 0
    described = []
    for at in range(_call("mtmd_input_chunks_size", chunks)):
        chunk = _call("mtmd_input_chunks_get", chunks, at)
        if image := _call("mtmd_input_chunk_get_tokens_image", chunk):
            indices = range(_call("mtmd_input_chunk_get_n_tokens", chunk))
            places = (_call("mtmd_image_tokens_get_decoder_pos", image, 5, i) for i in indices)
            described.append([(place.t, place.x, place.y, place.z) for place in places])
        else:
            tokens = _call("mtmd_input_chunk_get_tokens_text", chunk, ctypes.byref(count))
            described.append(list((c_int32 * count.value).from_address(tokens)))
    assert _call("mtmd_helper_eval_chunks", ctx, lctx, chunks, 0, 0, 512, True, ctypes.byref(n_past)) == 0
    n_vocab = _call("llama_vocab_n_tokens", _call("llama_model_get_vocab", model))
    return described, n_past.value, np.array((c_float * n_vocab).from_address(_call("llama_get_logits_ith", lctx, -1)))


def _sampler(step, path):
    name, *arguments = step
    if name == "logit_bias":
        biases = arguments.pop()
        arguments += [len(biases), (_c_type("llama_logit_bias") * len(biases))(*biases)]
    if name == "dry":
        breakers = [text.encode() for text in arguments.pop()]
        arguments += [(c_char_p * len(breakers))(*breakers), len(breakers)]
    return _call(f"llama_sampler_init_{name}", *(_vocab(path) if each == VOCAB else each for each in arguments))


def names(steps, vocab_path):
    return [_call("llama_sampler_name", _sampler(step, vocab_path)).decode() for step in steps]


def play(steps, vocab_path, rounds):
    """As sampler_cases.play."""
    chain, results = _call("llama_sampler_chain_init", _call("llama_sampler_chain_default_params")), []
    for step in steps:
        _call("llama_sampler_chain_add", chain, _sampler(step, vocab_path))
    for accepted, ids, logits in rounds:
        for token in accepted:
            _call("llama_sampler_accept", chain, token)
        data = np.zeros(len(ids), _TOKEN_DATA)
        data["id"], data["logit"] = ids, logits
        array = _c_type("llama_token_data_array")(data.ctypes.data, len(data), -1, False)
        _call("llama_sampler_apply", chain, ctypes.byref(array))
        left = data[(array.data - data.ctypes.data) // data.itemsize :][: array.size]  # XTC moves the pointer
        results.append(Left(left["id"], left["logit"], left["p"], int(left["id"][array.selected])))
        _call("llama_sampler_accept", chain, results[-1].token)
    _call("llama_sampler_free", chain)
    return results
