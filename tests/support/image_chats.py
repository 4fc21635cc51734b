"""Images as chats hold them, and the plainest way to answer about one."""

import base64
import io

from pyllama.api.context import core_context
from pyllama.core.batch import BatchRequest
from pyllama.core.vision.decoding import decode_chunk
from tests.support import engine


def image_part(image):
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    """From texts and images."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in parts]
    return {"role": "user", "content": content}


def last_logits(model, vision, parts):
    """After tokens and chunks that a new context reads one by one."""
    ctx = engine.context(model, n_ctx=1024)
    context, position = core_context(ctx), 0
    for part in parts:
        if isinstance(part, int):
            context.decode(BatchRequest([part], [position]))
        else:
            decode_chunk(context, part, vision.encode(part), 0, position, True)
        position += 1 if isinstance(part, int) else part.n_positions
    return context.logits(-1).copy()
