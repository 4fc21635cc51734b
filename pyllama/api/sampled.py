"""What the samplers that llama_set_sampler attached made of the last batch. `i` is as in llama_get_logits_ith."""

import numpy as np
from numpy.typing import NDArray

from pyllama.api.context import llama_context
from pyllama.api.handles import unwrap
from pyllama.core.sampling.candidates import Candidates
from pyllama.ggml.types import Floats
from pyllama.runtime.constants import LLAMA_TOKEN_NULL


def _result(ctx: llama_context, i: int) -> Candidates | None:
    return unwrap(ctx, llama_context).samplers.result(i)


def llama_get_sampled_token_ith(ctx: llama_context, i: int) -> int:
    """LLAMA_TOKEN_NULL if no sampler picked one. The sampler has not yet accepted it."""
    result = _result(ctx, i)
    return int(result.id[result.selected]) if result and result.selected >= 0 else LLAMA_TOKEN_NULL


def llama_get_sampled_candidates_ith(ctx: llama_context, i: int) -> NDArray[np.int32] | None:
    """The tokens that the sampler left, in the order of the logits and probabilities below."""
    return result.id if (result := _result(ctx, i)) else None


def llama_get_sampled_logits_ith(ctx: llama_context, i: int) -> Floats | None:
    return result.logit if (result := _result(ctx, i)) else None


def llama_get_sampled_probs_ith(ctx: llama_context, i: int) -> Floats | None:
    """None unless the sampler worked them out."""
    return result.p if (result := _result(ctx, i)) and result.p.any() else None


def llama_get_sampled_candidates_count_ith(ctx: llama_context, i: int) -> int:
    return result.size if (result := _result(ctx, i)) else 0


def llama_get_sampled_logits_count_ith(ctx: llama_context, i: int) -> int:
    return llama_get_sampled_candidates_count_ith(ctx, i)


def llama_get_sampled_probs_count_ith(ctx: llama_context, i: int) -> int:
    return 0 if (probabilities := llama_get_sampled_probs_ith(ctx, i)) is None else len(probabilities)
