"""Batches of embeddings with multi-axis positions, given to llama.cpp as they are to pyllama."""

import ctypes

import llama_cpp
import numpy as np
import pytest

import include_api as api
from tests.support import engine, image_prompts, projectors
from tests.support.architectures import EXACT


def _decode(ctx, part, position):
    if isinstance(part, image_prompts.EncodedImage):
        count, data, pos = part.chunk.n_tokens, np.array(part.embeddings), image_prompts.four_runs(part.chunk, position)
        given = {"embd": data.ctypes.data_as(ctypes.POINTER(ctypes.c_float))}
    else:
        count, data, pos = len(part), np.array(part, np.int32), np.arange(len(part), dtype=np.int32) + position
        given = {"token": data.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))}
    batch = llama_cpp.llama_batch(n_tokens=count, pos=pos.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), **given)
    assert llama_cpp.llama_decode(ctx, batch) == 0


@pytest.mark.parametrize("name", image_prompts.QWEN)
def test_llama_cpp_reads_images_alike(tmp_path, name):
    model, prompt = image_prompts.model_and_prompt(tmp_path, name)
    path, ours = projectors.files(tmp_path, name)[0], engine.context(model, **EXACT)
    theirs = llama_cpp.Llama(str(path), verbose=False, n_threads=1, n_threads_batch=1, **EXACT)
    assert llama_cpp.llama_model_rope_type(theirs.model) == api.llama_model_rope_type(model)
    assert llama_cpp.llama_model_n_embd_inp(theirs.model) == api.llama_model_n_embd_inp(model)
    for at, part in enumerate(prompt):
        position = image_prompts.n_positions(prompt[:at])
        _decode(theirs.ctx, part, position)
        found = image_prompts.read(ours, [part], position)[-1]
        expected = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(theirs.ctx, -1), found.shape)
        print(f"\n{name}, part {at}: {(error := engine.relative_error(found, expected)):.2g} from llama.cpp")
        assert error < 2e-3
        last = llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(theirs.ctx), 0)
        assert api.llama_memory_seq_pos_max(api.llama_get_memory(ours), 0) == last
