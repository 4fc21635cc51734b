"""Bitmaps, and the chunks of text and of images that mtmd_tokenize makes."""

from dataclasses import dataclass, replace

import numpy as np

from pyllama.api.handles import Handle, free, owned_by, unwrap
from pyllama.core.sampling.base import integer
from pyllama.core.tokenizer.vocab import as_text
from pyllama.core.vision.chunk import ImageChunk, Pixels
from pyllama.errors import ArgumentError, HandleError
from pyllama.runtime import constants as c


@dataclass(slots=True)
class mtmd_decoder_pos:
    """A token's time, column and row. Without multi-axis RoPE, every field is its position."""

    t: int = 0
    x: int = 0
    y: int = 0
    z: int = 0


@dataclass
class Bitmap:
    size: tuple[int, int]  # width and height
    data: bytes
    id: str = ""


@dataclass(frozen=True)
class PromptImage:
    chunk: ImageChunk
    id: str  # its bitmap's
    cut_for: object  # equal for the projectors that can encode it


@dataclass(frozen=True)
class InputChunk:
    content: tuple[int, ...] | PromptImage
    is_copy: bool = False


class mtmd_bitmap(Handle[Bitmap]):
    __slots__ = ()


class mtmd_image_tokens(Handle[PromptImage]):
    __slots__ = ()


class mtmd_input_chunk(Handle[InputChunk]):
    __slots__ = ()

    def __init__(self, chunk: InputChunk) -> None:
        super().__init__(chunk)
        if isinstance(chunk.content, PromptImage):
            self._owned.append(mtmd_image_tokens(chunk.content))


class mtmd_input_chunks(Handle[tuple[()]]):
    """Its chunks are the handles that it owns."""

    __slots__ = ()


def mtmd_bitmap_init(nx: int, ny: int, data: bytes | bytearray | memoryview | Pixels) -> mtmd_bitmap:
    """A copy of RGB pixels, row by row: bytes, or a uint8 array that is flat or of shape (ny, nx, 3)."""
    from pyllama.core.vision.images import check_size  # imports Pillow

    nx, ny = integer("nx", nx), integer("ny", ny)
    check_size(nx, ny, "the bitmap")
    if isinstance(data, bytes | bytearray | memoryview):
        data = np.frombuffer(bytes(data), np.uint8)
    if not isinstance(data, np.ndarray) or data.dtype != np.uint8:
        raise ArgumentError(f"a bitmap's data must be bytes or a uint8 array, not {getattr(data, 'dtype', type(data))}")
    if data.shape not in ((ny * nx * 3,), (ny, nx, 3)):
        raise ArgumentError(
            f"a bitmap of {nx} x {ny} takes {nx * ny * 3} bytes, or the shape {ny, nx, 3}, but got {data.shape}"
        )
    return mtmd_bitmap(Bitmap((nx, ny), data.tobytes()))


def mtmd_bitmap_get_nx(bitmap: mtmd_bitmap) -> int:
    return unwrap(bitmap, mtmd_bitmap).size[0]


def mtmd_bitmap_get_ny(bitmap: mtmd_bitmap) -> int:
    return unwrap(bitmap, mtmd_bitmap).size[1]


def mtmd_bitmap_get_data(bitmap: mtmd_bitmap) -> bytes:
    return unwrap(bitmap, mtmd_bitmap).data


def mtmd_bitmap_get_n_bytes(bitmap: mtmd_bitmap) -> int:
    return len(mtmd_bitmap_get_data(bitmap))


def mtmd_bitmap_is_audio(bitmap: mtmd_bitmap) -> bool:
    """Never: audio is not supported."""
    unwrap(bitmap, mtmd_bitmap)
    return False


def mtmd_bitmap_get_id(bitmap: mtmd_bitmap) -> str:
    """Empty until it is set."""
    return unwrap(bitmap, mtmd_bitmap).id


def mtmd_bitmap_set_id(bitmap: mtmd_bitmap, id: str | bytes | None) -> None:
    """A name of the caller's choice, which the chunks that are made from now on carry."""
    unwrap(bitmap, mtmd_bitmap).id = "" if id is None else as_text(id)


def mtmd_bitmap_free(bitmap: mtmd_bitmap) -> None:
    """Its chunks do not need it."""
    free(bitmap, mtmd_bitmap)


def mtmd_input_chunks_init() -> mtmd_input_chunks:
    """An empty list, for mtmd_tokenize to fill."""
    return mtmd_input_chunks(())


def chunks_of(chunks: mtmd_input_chunks) -> list[mtmd_input_chunk]:
    """The live list."""
    unwrap(chunks, mtmd_input_chunks)
    return owned_by(chunks)


def mtmd_input_chunks_size(chunks: mtmd_input_chunks) -> int:
    return len(chunks_of(chunks))


def mtmd_input_chunks_get(chunks: mtmd_input_chunks, idx: int) -> mtmd_input_chunk | None:
    """None beyond the ends. The chunk lasts until the list is freed or filled again."""
    members, idx = chunks_of(chunks), integer("idx", idx)
    return members[idx] if 0 <= idx < len(members) else None


def mtmd_input_chunks_free(chunks: mtmd_input_chunks) -> None:
    free(chunks, mtmd_input_chunks)


def content_of(chunk: mtmd_input_chunk) -> tuple[int, ...] | PromptImage:
    return unwrap(chunk, mtmd_input_chunk).content


def mtmd_input_chunk_get_type(chunk: mtmd_input_chunk) -> int:
    return c.MTMD_INPUT_CHUNK_TYPE_TEXT if isinstance(content_of(chunk), tuple) else c.MTMD_INPUT_CHUNK_TYPE_IMAGE


def mtmd_input_chunk_get_tokens_text(chunk: mtmd_input_chunk) -> list[int] | None:
    """None for an image's chunk."""
    return list(content) if isinstance(content := content_of(chunk), tuple) else None


def mtmd_input_chunk_get_tokens_image(chunk: mtmd_input_chunk) -> mtmd_image_tokens | None:
    """None for text. They last as long as the chunk."""
    return None if isinstance(content_of(chunk), tuple) else owned_by(chunk)[0]


def mtmd_input_chunk_get_n_tokens(chunk: mtmd_input_chunk) -> int:
    """The cells that it takes in a context."""
    return len(content) if isinstance(content := content_of(chunk), tuple) else content.chunk.n_tokens


def mtmd_input_chunk_get_n_pos(chunk: mtmd_input_chunk) -> int:
    """How far it moves the position on. With multi-axis RoPE, an image has fewer positions than tokens."""
    return len(content) if isinstance(content := content_of(chunk), tuple) else content.chunk.n_positions


def mtmd_input_chunk_get_id(chunk: mtmd_input_chunk) -> str | None:
    """That of its bitmap. None for text."""
    return None if isinstance(content := content_of(chunk), tuple) else content.id


def mtmd_input_chunk_copy(chunk: mtmd_input_chunk) -> mtmd_input_chunk:
    """One that outlives the list."""
    return mtmd_input_chunk(replace(unwrap(chunk, mtmd_input_chunk), is_copy=True))


def mtmd_input_chunk_free(chunk: mtmd_input_chunk) -> None:
    """For a copy."""
    if not unwrap(chunk, mtmd_input_chunk).is_copy:
        raise HandleError("this mtmd_input_chunk belongs to a list, and is freed with that")
    free(chunk, mtmd_input_chunk)


def mtmd_image_tokens_get_n_tokens(image_tokens: mtmd_image_tokens) -> int:
    return unwrap(image_tokens, mtmd_image_tokens).chunk.n_tokens


def mtmd_image_tokens_get_n_pos(image_tokens: mtmd_image_tokens) -> int:
    return unwrap(image_tokens, mtmd_image_tokens).chunk.n_positions


def mtmd_image_tokens_get_id(image_tokens: mtmd_image_tokens) -> str:
    return unwrap(image_tokens, mtmd_image_tokens).id


def mtmd_image_tokens_get_decoder_pos(image_tokens: mtmd_image_tokens, pos_0: int, i: int) -> mtmd_decoder_pos:
    """Of token `i`, if the chunk starts at the position `pos_0`."""
    chunk, start, i = unwrap(image_tokens, mtmd_image_tokens).chunk, integer("pos_0", pos_0), integer("i", i)
    if not 0 <= i < chunk.n_tokens:
        raise ArgumentError(f"there is no token {i} in a chunk of {chunk.n_tokens}")
    if not chunk.multi_axis:
        return mtmd_decoder_pos(*[start + i] * 4)
    row, column = divmod(i, chunk.grid[1])
    return mtmd_decoder_pos(t=start, x=start + column, y=start + row)
