"""Reads a chunk's embeddings into a sequence."""

from pyllama.core.batch import BatchRequest
from pyllama.core.context import Context, Outcome
from pyllama.core.vision.chunk import ImageChunk
from pyllama.ggml.types import Floats


def decode_chunk(
    context: Context, chunk: ImageChunk, embeddings: Floats, sequence: int, position: int, wants_logits: bool = False
) -> Outcome:
    """The sequence then goes on at `position + chunk.n_positions`. Unless it is done, the sequence is as it was.

    Hold the context's lock.
    """
    pages, count = context.cache.pages, chunk.n_tokens
    if not pages.has_room(count):
        return Outcome.NO_ROOM
    length, outcome, step = pages.length(sequence), Outcome.ABORTED, context.options.n_batch
    try:
        for start in range(0, count, step):
            own = range(start, min(start + step, count))
            outputs = [wants_logits and at == count - 1 for at in own]
            positions, part = [position + at for at in own], embeddings[start : own.stop]
            outcome = Outcome.ABORTED
            outcome = context.decode(BatchRequest([0] * len(own), positions, [(sequence,)] * len(own), outputs, part))
            if outcome != Outcome.DONE:
                break
    finally:
        if outcome != Outcome.DONE:
            pages.truncate(sequence, length)
    return outcome
