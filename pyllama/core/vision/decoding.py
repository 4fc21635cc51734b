"""Prefills a chunk's embeddings into a sequence."""

import numpy as np

from pyllama.core.batch import BatchRequest
from pyllama.core.running.context import Context, Outcome
from pyllama.core.vision.chunk import ImageChunk
from pyllama.ggml.types import Floats


def decode_chunk(
    context: Context, chunk: ImageChunk, embeddings: Floats, sequence: int, position: int, wants_logits: bool = False
) -> Outcome:
    """Prefill a chunk's embeddings, whole or not at all. The sequence goes on at `position + chunk.n_positions`.

    The chunk may exceed n_batch. One that is not causal is computed at once, whatever n_ubatch is.
    Hold the context's lock.
    """
    return context.decode(chunk_request(chunk, embeddings, sequence, position, wants_logits))


def chunk_request(
    chunk: ImageChunk, embeddings: Floats, sequence: int, position: int, wants_logits: bool
) -> BatchRequest:
    count = chunk.n_tokens
    outputs = [False] * (count - 1) + [wants_logits]
    request = BatchRequest([0] * count, None, [(sequence,)] * count, outputs, embeddings, is_atomic=True)
    request.causal, request.positions = chunk.causal, list(range(position, position + count))
    if chunk.is_cross_attended:
        request.positions, request.n_patches = [position] * count, count - 1
    if chunk.multi_axis:
        request.positions = [position] * count
        request.mrope_positions = np.vstack([request.positions, np.maximum(position + chunk.offsets, 0)])
    return request
