"""How the engine reads an image: a chunk a step, encoded unless the image cache has it."""

from pyllama.common.generation.image_cache import ImageCache
from pyllama.common.generation.prompt import MediaStart
from pyllama.common.generation.scheduler import ScheduledChunk
from pyllama.core.running.context import Context, Outcome
from pyllama.core.vision.decoding import decode_chunk


def read_image(context: Context, images: ImageCache, scheduled: ScheduledChunk) -> Outcome:
    """Encode one chunk of an image, and decode its embeddings into the job's sequence."""
    job, slot, start, stop = scheduled
    first = job.tokens[start]
    assert isinstance(first, MediaStart)
    if job.params.on_image:
        starts = [at for at, cell in enumerate(job.tokens) if isinstance(cell, MediaStart)]
        unread = [at for at in starts if at >= min(job.reply.cached_tokens, start)]
        job.params.on_image(unread.index(start), len(unread))
    embeddings = images.embeddings(first.chunk, job.params.owner, job.params.reuses_cache)
    if job.is_cancelled:
        return Outcome.ABORTED
    return decode_chunk(context, first.chunk, embeddings, slot.sequence, job.position(start), stop > job.next_position)
