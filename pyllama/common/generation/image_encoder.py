"""How the engine reads an image: a chunk a step, encoded unless that was done lately."""

from pyllama.common.generation.job import Job
from pyllama.common.generation.media import ImageCell
from pyllama.common.generation.scheduler import ScheduledChunk
from pyllama.core.running.context import Context, Outcome
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.decoding import decode_chunk
from pyllama.core.vision.model import VisionModel
from pyllama.ggml.types import Floats

_KEPT_BYTES = 128 << 20  # of embeddings, for images whose cells were dropped or follow another text


class Seeing:
    def __init__(self, context: Context, vision: VisionModel) -> None:
        self._context, self._vision = context, vision
        self._kept: dict[tuple[str, bytes], Floats] = {}  # by owner and digest, the least recently used first

    def read(self, chunk: ScheduledChunk) -> Outcome:
        """The chunk is one chunk."""
        job, sequence, first = chunk.job, chunk.slot.sequence, chunk.job.tokens[chunk.start]
        assert isinstance(first, ImageCell)
        if job.params.on_image:
            chunks = [at for at, cell in enumerate(job.tokens) if isinstance(cell, ImageCell)]
            unread = [at for at in chunks if at >= min(job.reply.cached_tokens, chunk.start)]
            job.params.on_image(unread.index(chunk.start), len(unread))
        embeddings = self._embeddings(job, first.chunk)
        if job.is_cancelled:
            return Outcome.ABORTED
        position = job.position(chunk.start)
        return decode_chunk(self._context, first.chunk, embeddings, sequence, position, chunk.stop > job.next_position)

    def _embeddings(self, job: Job, chunk: ImageChunk) -> Floats:
        kept, key = self._kept, (job.params.owner, chunk.digest)
        embeddings = kept.pop(key, None)
        if embeddings is None or not job.params.reuses_cache:
            embeddings = self._vision.encode(chunk)
        kept[key] = embeddings
        while sum(one.nbytes for one in kept.values()) > _KEPT_BYTES:
            del kept[next(iter(kept))]
        return embeddings
