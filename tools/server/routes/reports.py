"""What several routes say of a job: its settings as llama.cpp lists them, its tokens and its timings."""

import secrets
import time

from pyllama.common.chat import ChatPrompt, openai
from pyllama.common.generation import GenerationParams, Job
from pyllama.core.adapters import Adapters

from ..errors import Json
from ..options import SAMPLING_FIELDS
from ..service import Service

_PRIVATE = ("logit_bias", "dry_sequence_breakers")  # these can hold text, which other clients may not see
_FIXED = {
    "n_discard": 0,
    "chat_format": "Content-only",
    "reasoning_format": "none",
    "reasoning_in_content": False,
    "generation_prompt": "",
    "backend_sampling": False,
}


def lora_scales(service: Service, adapters: Adapters) -> list[Json]:
    scales = dict(adapters.loras)
    return [{"id": id, "scale": scales.get(lora, 0.0)} for id, (_, lora) in enumerate(service.loras)]


def speculation_types(service: Service) -> list[str]:
    chosen = service.engine.speculation
    kinds = {"draft-simple": chosen.draft, "draft-mtp": chosen.mtp_layer, "ngram-simple": chosen.lookup}
    return [name for name, source in kinds.items() if source is not None and chosen.n_max]


def listed_params(service: Service, params: GenerationParams) -> Json:
    sampling = params.sampling or service.sampling
    own = {field: getattr(sampling, name) for field, name in SAMPLING_FIELDS.items() if field not in _PRIVATE}
    return {
        "seed": sampling.seed,
        **own,
        "max_tokens": params.max_tokens,
        "n_predict": params.max_tokens,
        "n_keep": params.n_keep or 0,
        "stream": False,
        "n_probs": 0,
        "post_sampling_probs": False,
        "timings_per_token": False,
        "speculative.types": ",".join(speculation_types(service)) or "none",
        "lora": lora_scales(service, params.adapters or service.adapters),
        **_FIXED,
    }


def job_params(service: Service, job: Job) -> Json:
    """A job's settings as llama.cpp lists them, without any text of the request."""
    return listed_params(service, job.params) | {"n_probs": job.params.logprobs or 0} | service.tasks[job].switches


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def spelled(piece: bytes) -> str:
    """As OpenAI writes a token, which may be part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def input_tokens(prompt: ChatPrompt) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}


def was_cut(job: Job) -> bool:
    return openai.finish_reason(job) == "length"


class PromptProgress:
    """llama.cpp's `prompt_progress` for one job. The first report has only the cached tokens, and the last has all."""

    def __init__(self, service: Service, job: Job) -> None:
        self._slots, self._job, self._since = service.engine.slots.all, job, time.perf_counter()
        self._reported = -1  # tokens

    def news(self) -> list[Json]:
        """The fields to add to an event, for each report that is due."""
        reply, total, reports = self._job.reply, len(self._job.prompt), []
        read = total if reply.prompt_seconds else min(len(self._slots[reply.slot].tokens), total)
        for count in (reply.cached_tokens, read):
            if count > self._reported:
                self._reported, elapsed = count, round(1e3 * (time.perf_counter() - self._since))
                reports.append({"total": total, "cache": reply.cached_tokens, "processed": count, "time_ms": elapsed})
        return [{"prompt_progress": report} for report in reports]


def timings(job: Job) -> Json:
    """llama.cpp's timings. The prompt's time includes the first token's, so generation's rate is the others'."""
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
