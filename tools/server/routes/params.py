"""The settings of a reply, or the server's defaults, as llama.cpp lists them."""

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


def _params(service: Service, params: GenerationParams) -> Json:
    sampling = params.sampling or service.sampling
    own = {field: getattr(sampling, name) for field, name in SAMPLING_FIELDS.items() if field not in _PRIVATE}
    return {
        "seed": sampling.seed,
        **own,
        "max_tokens": params.max_tokens,
        "n_predict": params.max_tokens,
        "n_keep": params.keep or 0,
        "stream": False,
        "n_probs": 0,
        "post_sampling_probs": False,
        "timings_per_token": False,
        "speculative.types": ",".join(speculation_types(service)) or "none",
        "lora": lora_scales(service, params.adapters or service.adapters),
        **_FIXED,
    }


def default_params(service: Service) -> Json:
    return _params(service, service.settings.defaults)


def job_params(service: Service, job: Job) -> Json:
    """Without any text of the request."""
    return _params(service, job.params) | {"n_probs": job.params.logprobs or 0} | service.tasks[job].switches
