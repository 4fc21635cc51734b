"""The functions of mtmd.h: bitmaps, the chunks that a prompt with images becomes, and an image's embeddings."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, cast

import numpy as np

from pyllama.api.handles import Handle, free, owned_by, unwrap
from pyllama.api.logs import LogCallback, llama_log_set
from pyllama.api.model import llama_model
from pyllama.backends.cpu.host import default_threads
from pyllama.core.sampling.base import integer
from pyllama.core.tokenizer.vocab import Fragment, Vocab, as_text, join_texts
from pyllama.core.vision.chunk import ImageChunk, Pixels
from pyllama.core.vision.model import VisionModel
from pyllama.errors import ArgumentError, HandleError, ModelFileError, freeing_on_failure
from pyllama.files import StrPath
from pyllama.ggml import GgufFile
from pyllama.ggml.types import Floats
from pyllama.runtime import constants as c
from pyllama.runtime.params import check_params, checked_path, require_type
from pyllama.runtime.projector import open_projector, token_limits

log = logging.getLogger(__name__)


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
        return mtmd_decoder_pos(*[start if chunk.is_cross_attended else start + i] * 4)
    y, x = (max(start + offset, 0) for offset in chunk.offsets[:, i].tolist())
    return mtmd_decoder_pos(t=start, x=x, y=y, z=start if chunk.has_time_last else 0)


def mtmd_default_marker() -> str:
    """What stands for an image in a prompt."""
    return "<__media__>"


@dataclass(slots=True)
class mtmd_context_params:
    use_gpu: bool = True  # the first that has part of the model
    print_timings: bool = True  # to the log, at level INFO
    n_threads: int = field(default_factory=default_threads)
    image_marker: str | bytes | None = None  # replaced by media_marker
    media_marker: str | bytes = field(default_factory=mtmd_default_marker)
    flash_attn_type: int = c.LLAMA_FLASH_ATTN_TYPE_AUTO
    warmup: bool = True
    image_min_tokens: int = -1  # of one image; -1 leaves it to the projector
    image_max_tokens: int = -1
    cb_eval: Callable[..., bool] | None = None
    cb_eval_user_data: Any = None


@dataclass(slots=True)
class mtmd_input_text:
    text: str | bytes = ""
    add_special: bool = False
    parse_special: bool = False


@dataclass(slots=True)
class mtmd_caps:
    inp_vision: bool = False
    inp_audio: bool = False


@dataclass
class OpenProjector:
    vision: VisionModel
    vocab: Vocab
    marker: str
    logs_timings: bool
    output: Floats | None = None  # of the last chunk that was encoded

    @property
    def cuts(self) -> object:
        projector = self.vision.projector
        return projector.name, projector.image_size, projector.patch

    def encode(self, image: PromptImage) -> Floats:
        if image.cut_for != self.cuts:
            raise ArgumentError("this chunk was made for another projector")
        started = time.perf_counter()
        self.output = embeddings = self.vision.encode(image.chunk)
        if self.logs_timings:
            log.info("encoded %d tokens of an image in %.0f ms", len(embeddings), (time.perf_counter() - started) * 1e3)
        return embeddings


class mtmd_context(Handle[OpenProjector]):
    __slots__ = ()


def mtmd_context_params_default() -> mtmd_context_params:
    return mtmd_context_params()


@freeing_on_failure
def mtmd_init_from_file(
    mmproj_fname: StrPath | bytes, text_model: llama_model, ctx_params: mtmd_context_params
) -> mtmd_context:
    """Load a projector, which then serves any of the model's contexts."""
    model, params = unwrap(text_model, llama_model), ctx_params
    only: dict[str, Any] = {"image_marker": [None, "<__image__>", b"<__image__>"], "cb_eval": [None]}
    check_params(params, mtmd_context_params, only, ("flash_attn_type", "warmup"))
    if not (marker := as_text(params.media_marker)):
        raise ArgumentError("media_marker cannot be empty")
    limits, threads = token_limits(params.image_min_tokens, params.image_max_tokens), max(int(params.n_threads), 0)
    vision = open_projector(checked_path(mmproj_fname), model, threads=threads, offload=params.use_gpu, limits=limits)
    return mtmd_context(OpenProjector(vision, model.vocab, marker, bool(params.print_timings)))


def mtmd_free(ctx: mtmd_context) -> None:
    free(ctx, mtmd_context)


def mtmd_get_cap_from_file(mmproj_fname: StrPath | bytes) -> mtmd_caps:
    """From the file's keys alone. `inp_audio` is false whatever they say."""
    metadata = GgufFile(path := checked_path(mmproj_fname)).metadata
    if metadata.string("general.architecture", "") != "clip":
        raise ModelFileError(f"{path} is not a projector (mmproj): its architecture is not clip")
    return mtmd_caps(inp_vision=metadata.flag("clip.has_vision_encoder", False))


def mtmd_support_vision(ctx: mtmd_context) -> bool:
    """Always: a projector without a vision encoder does not load."""
    unwrap(ctx, mtmd_context)
    return True


def mtmd_support_audio(ctx: mtmd_context) -> bool:
    """Never."""
    unwrap(ctx, mtmd_context)
    return False


def mtmd_get_audio_sample_rate(ctx: mtmd_context) -> int:
    """-1, for no support."""
    unwrap(ctx, mtmd_context)
    return -1


def mtmd_decode_use_non_causal(ctx: mtmd_context, chunk: mtmd_input_chunk | None) -> bool:
    """Whether the tokens of an image's chunk see each other. None or a text asks about images in general."""
    causal = unwrap(ctx, mtmd_context).vision.projector.causal
    if chunk is not None and isinstance(image := content_of(chunk), PromptImage):
        causal = image.chunk.causal
    return not causal


def mtmd_decode_use_mrope(ctx: mtmd_context) -> bool:
    """Whether an image's tokens have rows and columns."""
    return unwrap(ctx, mtmd_context).vision.projector.multi_axis


def _image_parts(opened: OpenProjector, bitmap: Bitmap, number: int) -> Iterator[Fragment | PromptImage]:
    from PIL import Image  # slow to import

    from pyllama.core.vision.chunk import with_number

    for part in with_number(opened.vision.parts(Image.frombytes("RGB", bitmap.size, bitmap.data)), number):
        if isinstance(part, str):
            yield from opened.vocab.split_special(part, True)
        else:
            yield PromptImage(part, bitmap.id, opened.cuts)


def _contents(vocab: Vocab, parts: list[Fragment | PromptImage]) -> Iterator[tuple[int, ...] | PromptImage]:
    """Texts that meet are tokenized as one, as they were in training."""
    for at, (is_image, run) in enumerate(groupby(join_texts(parts), lambda part: isinstance(part, PromptImage))):
        if is_image:
            yield from cast("Iterator[PromptImage]", run)
        elif tokens := vocab.encode_fragments(cast("list[Fragment]", list(run)), at == 0):
            yield tuple(tokens)


def mtmd_tokenize(
    ctx: mtmd_context, output: mtmd_input_chunks, text: mtmd_input_text, bitmaps: Sequence[mtmd_bitmap] | None
) -> int:
    """Replace the chunks of `output` with those of the text, which has a marker for each bitmap. Gives 0.

    An image becomes one chunk or several, with the model's own text around them. A failure changes nothing.
    """
    opened, members = unwrap(ctx, mtmd_context), chunks_of(output)
    require_type(text, mtmd_input_text)
    if not isinstance(bitmaps, Sequence | None):
        raise ArgumentError(f"expected a list of bitmaps, but got {bitmaps!r:.80}")
    images, vocab = [unwrap(bitmap, mtmd_bitmap) for bitmap in bitmaps or ()], opened.vocab
    first, *rest = (
        vocab.split_special(one, bool(text.parse_special)) for one in as_text(text.text).split(opened.marker)
    )
    if len(rest) != len(images):
        raise ArgumentError(
            f"the text has {opened.marker} {len(rest)} times, but the number of bitmaps is {len(images)}"
        )
    parts: list[Fragment | PromptImage] = [*first]
    for number, (image, following) in enumerate(zip(images, rest, strict=True)):
        parts += [*_image_parts(opened, image, number), *following]
    if text.add_special:
        parts = [*vocab.opening, *parts, *vocab.closing]
    outdated, members[:] = members.copy(), [mtmd_input_chunk(InputChunk(one)) for one in _contents(vocab, parts)]
    for chunk in outdated:
        free(chunk, mtmd_input_chunk)
    return 0


def mtmd_encode(ctx: mtmd_context, image_tokens: mtmd_image_tokens) -> int:
    """As mtmd_encode_chunk."""
    unwrap(ctx, mtmd_context).encode(unwrap(image_tokens, mtmd_image_tokens))
    return 0


def mtmd_encode_chunk(ctx: mtmd_context, chunk: mtmd_input_chunk) -> int:
    """Compute what mtmd_get_output_embd gives. Text needs no encoding, and changes nothing. Gives 0."""
    opened = unwrap(ctx, mtmd_context)
    if isinstance(image := content_of(chunk), PromptImage):
        opened.encode(image)
    return 0


def mtmd_get_output_embd(ctx: mtmd_context) -> Floats | None:
    """The (tokens, n_embd_inp) embeddings of the last chunk that any thread encoded. None before the first."""
    return unwrap(ctx, mtmd_context).output


def mtmd_log_set(log_callback: LogCallback | None, user_data: Any) -> None:
    """As llama_log_set: the library has one log."""
    llama_log_set(log_callback, user_data)
