"""The settings of a reply, or the server's defaults, as llama.cpp lists them."""

from pyllama.common.generation import Job, Limits
from pyllama.common.sampling import SamplingOptions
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
    kinds = {"draft-simple": chosen.draft, "draft-mtp": chosen.prediction, "ngram-simple": chosen.lookup}
    return [name for name, source in kinds.items() if source is not None and chosen.most]


def _params(service: Service, sampling: SamplingOptions, limits: Limits, adapters: Adapters) -> Json:
    own = {field: getattr(sampling, name) for field, name in SAMPLING_FIELDS.items() if field not in _PRIVATE}
    return {
        "seed": sampling.seed,
        **own,
        "max_tokens": limits.max_tokens,
        "n_predict": limits.max_tokens,
        "n_keep": limits.keep or 0,
        "stream": False,
        "n_probs": 0,
        "post_sampling_probs": False,
        "timings_per_token": False,
        "speculative.types": ",".join(speculation_types(service)) or "none",
        "lora": lora_scales(service, adapters),
        **_FIXED,
    }


def default_params(service: Service) -> Json:
    defaults = service.settings.replying
    return _params(service, defaults.sampling, Limits(defaults.max_tokens, keep=defaults.keep), service.adapters)


def job_params(service: Service, job: Job) -> Json:
    """Without any text of the request."""
    request, task = job.request, service.tasks[job]
    params = _params(service, task.sampling, request.limits, request.adapters or service.adapters)
    return params | {"n_probs": request.odds or 0} | task.switches
