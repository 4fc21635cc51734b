"""llama.cpp's libmtmd, through llama-cpp-python."""

import ctypes
import os
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd


class LlamaCppVision:
    def __init__(self, model: Path, projector: Path, threads: int = 1, flash_attention: int = -1, **options) -> None:
        self.llama = llama_cpp.Llama(str(model), verbose=False, n_threads=threads, **options)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.warmup, params.flash_attn_type = threads, False, flash_attention
        self.context = mtmd.mtmd_init_from_file(os.fsencode(projector), self.llama.model, params)
        if not self.context:
            raise ValueError(f"llama.cpp cannot load {projector}")

    def chunks(self, pixels: np.ndarray, text: bytes = b"<__media__>") -> list:
        height, width, _ = pixels.shape
        bitmap = mtmd.mtmd_bitmap_init(width, height, (ctypes.c_uint8 * pixels.size).from_buffer_copy(pixels.tobytes()))
        chunks, given = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(text, len(text), False, True)
        if mtmd.mtmd_tokenize(self.context, chunks, ctypes.byref(given), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1):
            raise ValueError("llama.cpp cannot cut the image up")
        return [mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks))]

    def tokens(self, chunk) -> list[int] | None:
        """None for an image's."""
        count = ctypes.c_size_t()
        found = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
        return found[: count.value] if found else None

    def encode(self, chunk) -> np.ndarray:
        if mtmd.mtmd_encode_chunk(self.context, chunk):
            raise ValueError("llama.cpp cannot encode the image")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), llama_cpp.llama_model_n_embd_inp(self.llama.model)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.context), shape).copy()

    def embeddings(self, pixels: np.ndarray) -> np.ndarray:
        return np.concatenate([self.encode(chunk) for chunk in self.chunks(pixels) if self.tokens(chunk) is None])
