"""Records the logits that llama.cpp's MTP layers draft with, fed as its server feeds them."""

import ctypes
import os
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from tests.support.architectures import TOKENS
from tests.support.mtp import ADDED, N_DRAFTED, NAMES, READ, RECORDING, with_mtp_layer

_LIBRARY = llama_cpp.llama_cpp._lib
_LIBRARY.llama_set_embeddings_nextn.argtypes = [ctypes.c_void_p, ctypes.c_bool, ctypes.c_bool]
_LIBRARY.llama_get_embeddings_nextn_ith.argtypes = [ctypes.c_void_p, ctypes.c_int32]
_LIBRARY.llama_get_embeddings_nextn_ith.restype = ctypes.POINTER(ctypes.c_float)


def _context(model, kind):
    params = llama_cpp.llama_context_default_params()
    params.ctx_type, params.type_k, params.type_v, params.n_threads, params.n_threads_batch = kind, 0, 0, 1, 1
    ctx = llama_cpp.llama_init_from_model(model, params)
    _LIBRARY.llama_set_embeddings_nextn(ctx, True, False)
    return ctx


def _step(ctx, position, width, before=None):
    """The final state of one of TOKENS."""
    batch = llama_cpp.llama_batch_ext_init(ctx)
    at = llama_cpp.llama_batch_ext_add_token(batch, 0, TOKENS[position])
    llama_cpp.llama_batch_ext_set_pos(batch, at, (ctypes.c_int32 * 4)(*[position] * 4))
    llama_cpp.llama_batch_ext_set_output_logits(batch, at, True)
    if before is not None:
        state = llama_cpp.llama_embd(before.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, width)
        assert llama_cpp.llama_batch_ext_set_embd_state(batch, at, state)
    assert llama_cpp.llama_process(ctx, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    llama_cpp.llama_batch_ext_free(batch)
    return np.array(_LIBRARY.llama_get_embeddings_nextn_ith(ctx, 0)[:width], np.float32)


def llama_cpp_draft_logits(path):
    params = llama_cpp.llama_model_default_params()
    params.load_mtp = True
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    width, n_vocab = (
        llama_cpp.llama_model_n_embd(model),
        llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)),
    )
    main, draft = (
        _context(model, llama_cpp.LLAMA_CONTEXT_TYPE_DEFAULT),
        _context(model, llama_cpp.LLAMA_CONTEXT_TYPE_MTP),
    )
    state, rows = np.zeros(width, np.float32), []
    for position in range(READ + N_DRAFTED):
        own = _step(draft, position, width, state)
        state = _step(main, position, width) if position < READ else own
        rows.append(llama_cpp.llama_get_logits_ith(draft, 0)[:n_vocab])
    return np.array(rows[READ:], np.float32)


def main():
    with tempfile.TemporaryDirectory() as folder:
        logits = {name: llama_cpp_draft_logits(with_mtp_layer(Path(folder), name)) for name in (*NAMES, *ADDED)}
    np.savez_compressed(RECORDING, **logits)


if __name__ == "__main__":
    main()
