"""Projectors: from a prompt with images to chunks, and from an image's chunk to embeddings."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyllama.api.handles import Handle, free, unwrap
from pyllama.api.logs import LogCallback, llama_log_set
from pyllama.api.model import llama_model
from pyllama.api.mtmd_inputs import (
    Bitmap,
    InputChunk,
    PromptImage,
    chunks_of,
    content_of,
    mtmd_bitmap,
    mtmd_image_tokens,
    mtmd_input_chunk,
    mtmd_input_chunks,
)
from pyllama.backends.cpu.host import default_threads
from pyllama.core.tokenizer.vocab import Fragment, Vocab, as_text
from pyllama.core.vision.model import VisionModel
from pyllama.errors import ArgumentError, ModelFileError, freeing_on_failure
from pyllama.files import StrPath
from pyllama.ggml import GgufFile
from pyllama.ggml.types import Floats
from pyllama.runtime import constants as c
from pyllama.runtime.params import check_params, checked_path, require_type
from pyllama.runtime.projector import open_projector, token_limits

log = logging.getLogger(__name__)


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


def _image_parts(opened: OpenProjector, bitmap: Bitmap) -> Iterator[Fragment | PromptImage]:
    from PIL import Image  # slow to import

    for part in opened.vision.parts(Image.frombytes("RGB", bitmap.size, bitmap.data)):
        if isinstance(part, str):
            yield from opened.vocab.split_special(part, True)
        else:
            yield PromptImage(part, bitmap.id, opened.cuts)


def _contents(vocab: Vocab, parts: list[Fragment | PromptImage]) -> Iterator[tuple[int, ...] | PromptImage]:
    """Texts that meet are tokenized as one, as they were in training."""
    fragments: list[Fragment] = []
    starts_text = True
    for part in (*parts, None):
        if isinstance(part, str) and fragments and isinstance(fragments[-1], str):
            fragments[-1] += part
        elif isinstance(part, str | int):
            fragments.append(part)
        else:
            if tokens := vocab.encode_fragments(fragments, starts_text):
                yield tuple(tokens)
            if part:
                yield part
            fragments, starts_text = [], False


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
    for image, following in zip(images, rest, strict=True):
        parts += [*_image_parts(opened, image), *following]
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
