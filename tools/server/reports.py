"""What several routes say of a finished job."""

import secrets

from pyllama.common.chat import openai
from pyllama.common.generation import Job

from .errors import Json


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def spelled(piece: bytes) -> str:
    """As OpenAI writes a token, which may be part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def was_cut(job: Job) -> bool:
    return openai.finish_reason(job) == "length"


def timings(job: Job) -> Json:
    """llama.cpp's. The prompt's time includes the first token's, so the rate of generation is that of the others."""
    reply = job.reply
    read, made = len(job.prompt) - reply.cached_tokens, len(reply.tokens)
    found: Json = {"cache_n": reply.cached_tokens}
    for name, count, timed, seconds in (
        ("prompt", read, read, reply.prompt_seconds),
        ("predicted", made, made - 1, reply.decoding_seconds),
    ):
        is_timed = timed > 0 and seconds > 0
        found |= {
            f"{name}_n": count,
            f"{name}_ms": 1e3 * seconds,
            f"{name}_per_token_ms": 1e3 * seconds / timed if is_timed else 0.0,
            f"{name}_per_second": timed / seconds if is_timed else 0.0,
        }
    return found | ({"draft_n": reply.drafted, "draft_n_accepted": reply.accepted} if reply.drafted else {})
