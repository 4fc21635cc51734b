"""Image files as bitmaps, and the decoding of chunks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from pyllama.api.context import core_context, decode_request, llama_context
from pyllama.api.handles import unwrap
from pyllama.api.logs import LogCallback, llama_log_set
from pyllama.api.mtmd import (
    Bitmap,
    OpenProjector,
    PromptImage,
    chunks_of,
    content_of,
    mtmd_bitmap,
    mtmd_context,
    mtmd_decoder_pos,
    mtmd_image_tokens,
    mtmd_image_tokens_get_decoder_pos,
    mtmd_image_tokens_get_n_tokens,
    mtmd_input_chunk,
    mtmd_input_chunk_get_n_pos,
    mtmd_input_chunk_get_n_tokens,
    mtmd_input_chunks,
)
from pyllama.core.batch import BatchRequest
from pyllama.core.running.context import Outcome
from pyllama.core.sampling.base import integer
from pyllama.core.vision.decoding import chunk_request
from pyllama.errors import ArgumentError
from pyllama.files import StrPath
from pyllama.ggml.types import Floats
from pyllama.runtime.params import checked_path, finite_floats

if TYPE_CHECKING:
    from PIL.Image import Image


def mtmd_helper_log_set(log_callback: LogCallback | None, user_data: Any) -> None:
    """As llama_log_set."""
    llama_log_set(log_callback, user_data)


def _bitmap(image: Image) -> mtmd_bitmap:
    return mtmd_bitmap(Bitmap(image.size, image.tobytes()))


def mtmd_helper_bitmap_init_from_file(ctx: mtmd_context, fname: StrPath | bytes) -> mtmd_bitmap:
    """An image file's pixels: upright, and with white behind what is transparent."""
    from pyllama.core.vision.images import image_from_file  # imports Pillow

    unwrap(ctx, mtmd_context)
    return _bitmap(image_from_file(checked_path(fname)))


def mtmd_helper_bitmap_init_from_buf(ctx: mtmd_context, buf: bytes | bytearray | memoryview) -> mtmd_bitmap:
    """The same, from the file's bytes."""
    from pyllama.core.vision.images import open_image

    unwrap(ctx, mtmd_context)
    if not isinstance(buf, bytes | bytearray | memoryview):
        raise ArgumentError(f"buf must be the bytes of an image file, not {type(buf).__name__}")
    return _bitmap(open_image(bytes(buf), "the image"))


def mtmd_helper_get_n_tokens(chunks: mtmd_input_chunks) -> int:
    return sum(map(mtmd_input_chunk_get_n_tokens, chunks_of(chunks)))


def mtmd_helper_get_n_pos(chunks: mtmd_input_chunks) -> int:
    return sum(map(mtmd_input_chunk_get_n_pos, chunks_of(chunks)))


def mtmd_helper_image_get_decoder_pos(image: mtmd_image_tokens, pos_0: int) -> list[mtmd_decoder_pos]:
    """For each token."""
    return [mtmd_image_tokens_get_decoder_pos(image, pos_0, i) for i in range(mtmd_image_tokens_get_n_tokens(image))]


class _Prefill:
    """Prefills chunks into one sequence, from a position on."""

    def __init__(self, ctx: mtmd_context, lctx: llama_context, n_past: int, seq_id: int, n_batch: int) -> None:
        self._projector: OpenProjector = unwrap(ctx, mtmd_context)
        self._lctx, self._core = lctx, core_context(lctx)
        self._position, self._sequence = integer("n_past", n_past), integer("seq_id", seq_id)
        self._n_batch = min(integer("n_batch", n_batch), self._core.options.n_batch)
        if self._n_batch < 1:
            raise ArgumentError(f"n_batch must be at least 1, but is {n_batch}")

    def run(self, chunks: list[mtmd_input_chunk], logits_last: bool, encoded: Floats | None = None) -> tuple[int, int]:
        pages = self._core.cache.pages
        with self._core.lock.held():
            pages.length(self._sequence)  # refuses a wrong id
            if not pages.has_free_cells(sum(map(mtmd_input_chunk_get_n_tokens, chunks))):
                return int(Outcome.CACHE_FULL), self._position
            for at, chunk in enumerate(chunks, start=1):
                for request, n_positions in self._batches(chunk, bool(logits_last) and at == len(chunks), encoded):
                    if outcome := decode_request(self._lctx, request):
                        return outcome, max(self._position, pages.position_range(self._sequence)[1] + 1)
                    self._position += n_positions
        return int(Outcome.DONE), self._position

    def _batches(
        self, chunk: mtmd_input_chunk, wants_logits: bool, encoded: Floats | None
    ) -> Iterator[tuple[BatchRequest, int]]:
        if isinstance(content := content_of(chunk), PromptImage):
            embeddings, image = self._projector.encode(content) if encoded is None else encoded, content.chunk
            yield chunk_request(image, embeddings, self._sequence, self._position, wants_logits), image.n_positions
            return
        for start in range(0, len(content), self._n_batch):
            count = len(tokens := list(content[start : start + self._n_batch]))
            outputs = [False] * (count - 1) + [wants_logits and start + count == len(content)]
            positions = list(range(self._position, self._position + count))
            yield BatchRequest(tokens, positions, [(self._sequence,)] * count, outputs), count


def mtmd_helper_eval_chunks(
    ctx: mtmd_context,
    lctx: llama_context,
    chunks: mtmd_input_chunks,
    n_past: int,
    seq_id: int,
    n_batch: int,
    logits_last: bool,
) -> tuple[int, int]:
    """Encode and decode the chunks from the position `n_past` on. Gives llama_decode's result and the next position.

    If they do not all fit, nothing is done. An abort keeps what was finished, and never a part of an image's chunk.
    """
    return _Prefill(ctx, lctx, n_past, seq_id, n_batch).run(chunks_of(chunks).copy(), logits_last)


def mtmd_helper_eval_chunk_single(
    ctx: mtmd_context,
    lctx: llama_context,
    chunk: mtmd_input_chunk,
    n_past: int,
    seq_id: int,
    n_batch: int,
    logits_last: bool,
) -> tuple[int, int]:
    """As mtmd_helper_eval_chunks."""
    return _Prefill(ctx, lctx, n_past, seq_id, n_batch).run([chunk], logits_last)


def mtmd_helper_decode_image_chunk(
    ctx: mtmd_context,
    lctx: llama_context,
    chunk: mtmd_input_chunk,
    encoded_embd: ArrayLike,
    n_past: int,
    seq_id: int,
    n_batch: int,
) -> tuple[int, int]:
    """The same, without logits, for an image's chunk whose embeddings mtmd_get_output_embd gave."""
    if not isinstance(content_of(chunk), PromptImage):
        raise ArgumentError("this chunk is text, and not an image")
    shape = mtmd_input_chunk_get_n_tokens(chunk), core_context(lctx).model.architecture.n_embd_inp
    if (embeddings := finite_floats("encoded_embd", encoded_embd)).shape not in (shape, (shape[0] * shape[1],)):
        raise ArgumentError(f"encoded_embd has the shape {embeddings.shape}, but this chunk's is {shape}")
    return _Prefill(ctx, lctx, n_past, seq_id, n_batch).run([chunk], False, embeddings.reshape(shape))
