"""Samplers and their chains: the built-in ones, those written in Python, and those that a context applies."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from pyllama.api.context import llama_context
from pyllama.api.handles import free, owned_by, unwrap
from pyllama.api.sampler_handle import llama_sampler
from pyllama.api.vocab import llama_vocab
from pyllama.core.sampling.base import Chain, Sampler, integer
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.choosers import AdaptiveP, Dist, Greedy, Mirostat, MirostatV2
from pyllama.core.sampling.dry import Dry, DrySettings
from pyllama.core.sampling.filters import MinP, TopK, TopNSigma, TopP, Typical, Xtc
from pyllama.core.sampling.infill import Infill
from pyllama.core.sampling.reweighting import DynamicTemperature, LogitBias, Penalties, Temperature
from pyllama.core.tokenizer.vocab import as_text
from pyllama.errors import ArgumentError, HandleError, UnsupportedError
from pyllama.ggml.types import Floats
from pyllama.runtime.constants import LLAMA_TOKEN_NULL
from pyllama.runtime.params import check_params, require_type

log = logging.getLogger(__name__)


@dataclass(slots=True)
class llama_sampler_i:
    """Each callback's first argument is the sampler, whose `ctx` holds its state. Only `apply` is required."""

    name: Callable[[Any], str | bytes] | None = None
    accept: Callable[[Any, int], None] | None = None
    apply: Callable[[Any, Candidates], None] | None = None
    reset: Callable[[Any], None] | None = None
    clone: Callable[[Any], llama_sampler] | None = None
    free: Callable[[Any], None] | None = None
    backend_init: Callable[..., bool] | None = None
    backend_accept: Callable[..., None] | None = None
    backend_apply: Callable[..., None] | None = None
    backend_set_input: Callable[..., None] | None = None


class _CustomHandle(llama_sampler):
    """A llama_sampler with the two fields that callbacks read."""

    __slots__ = ("ctx", "iface")

    def __init__(self, iface: llama_sampler_i, ctx: Any) -> None:
        super().__init__(_CallbackSampler(self))
        self.iface, self.ctx = iface, ctx

    def cloned(self) -> llama_sampler:
        unwrap(self, llama_sampler)
        if self.iface.clone is None:
            if self.ctx is not None:
                raise UnsupportedError("a sampler that has a ctx needs a clone callback to be cloned")
            return _CustomHandle(self.iface, None)
        twin = self.iface.clone(self)
        if not isinstance(twin, llama_sampler) or twin is self or twin._in_chain:
            raise HandleError(f"the clone callback must return a new llama_sampler, but returned {twin!r:.80}")
        return twin


class _CallbackSampler(Sampler):
    def __init__(self, handle: _CustomHandle) -> None:
        self._handle = handle

    @property
    def _iface(self) -> llama_sampler_i:
        unwrap(self._handle, llama_sampler)  # a context can still hold a sampler whose `free` has been called
        return self._handle.iface

    @property
    def name(self) -> str:  # type: ignore[override]
        return as_text(name(self._handle)) if (name := self._iface.name) else "custom"

    def accept(self, token: int) -> None:
        if accept := self._iface.accept:
            accept(self._handle, token)

    def reset(self) -> None:
        if reset := self._iface.reset:
            reset(self._handle)

    def clone(self) -> Self:
        return cast(Self, unwrap(self._handle.cloned(), llama_sampler))

    def apply(self, candidates: Candidates) -> None:
        _copy_arrays(candidates)  # they are the context's or the caller's, and the callback may write to them
        _required_apply(self._iface)(self._handle, candidates)
        candidates.normalize()
        _copy_arrays(candidates)  # and it may keep them, or have put in arrays of its own
        candidates.selected = integer("cur_p.selected", candidates.selected)


def _copy_arrays(candidates: Candidates) -> None:
    candidates.id, candidates.logit, candidates.p = candidates.id.copy(), candidates.logit.copy(), candidates.p.copy()


def _required_apply(iface: llama_sampler_i) -> Callable[[Any, Candidates], None]:
    if iface.apply is None:
        raise ArgumentError("a llama_sampler_i needs an apply callback")
    return iface.apply


def llama_sampler_init(iface: llama_sampler_i, ctx: Any) -> _CustomHandle:
    """A sampler made of callbacks. `ctx` is any object, or None."""
    require_type(iface, llama_sampler_i)
    _required_apply(iface)
    for known in fields(iface):
        callback = getattr(iface, known.name)
        if callback is not None and not callable(callback):
            raise ArgumentError(f"llama_sampler_i.{known.name} must be a function or None, but is {callback!r:.80}")
        if callback is not None and known.name.startswith("backend_"):
            log.info("%s has no effect here: samplers always run through apply", known.name)
    return _CustomHandle(iface, ctx)


llama_token_data_array = Candidates


@dataclass(slots=True)
class llama_sampler_chain_params:
    no_perf: bool = True


@dataclass(slots=True)
class llama_logit_bias:
    token: int = 0
    bias: float = 0.0


def _sampler(smpl: llama_sampler) -> Sampler:
    return unwrap(smpl, llama_sampler)


def core_chain(chain: llama_sampler) -> Chain:
    sampler = _sampler(chain)
    if not isinstance(sampler, Chain):
        raise HandleError(f"expected a sampler chain, but got the sampler {sampler.name!r}")
    return sampler


def _with_members(smpl: llama_sampler) -> Iterator[llama_sampler]:
    yield smpl
    for member in owned_by(smpl):
        yield from _with_members(member)


def llama_sampler_chain_default_params() -> llama_sampler_chain_params:
    return llama_sampler_chain_params()


def llama_sampler_chain_init(params: llama_sampler_chain_params) -> llama_sampler:
    check_params(params, llama_sampler_chain_params, {}, ())
    return llama_sampler(Chain())


def llama_sampler_chain_add(chain: llama_sampler, smpl: llama_sampler) -> None:
    """The chain now owns the sampler, and frees it."""
    samplers, sampler = core_chain(chain).samplers, _sampler(smpl)
    if smpl._in_chain or chain in _with_members(smpl):
        raise HandleError("a sampler can be in only one chain, and a chain cannot hold itself")
    samplers.append(sampler)
    owned_by(chain).append(smpl)
    smpl._in_chain = True


def llama_sampler_chain_n(chain: llama_sampler) -> int:
    return len(core_chain(chain).samplers)


def llama_sampler_chain_get(chain: llama_sampler, i: int) -> llama_sampler | None:
    """Sampler `i`, or the chain itself for -1. None if there is none, or if `chain` is no chain."""
    if not isinstance(_sampler(chain), Chain):
        return None
    return chain if i == -1 else owned_by(chain)[i] if 0 <= i < len(owned_by(chain)) else None


def llama_sampler_chain_remove(chain: llama_sampler, i: int) -> llama_sampler | None:
    """The caller owns the sampler again."""
    if not 0 <= i < llama_sampler_chain_n(chain):
        return None
    del core_chain(chain).samplers[i]
    smpl: llama_sampler = owned_by(chain).pop(i)
    smpl._in_chain = False
    return smpl


def llama_sampler_init_greedy() -> llama_sampler:
    return llama_sampler(Greedy())


def llama_sampler_init_dist(seed: int) -> llama_sampler:
    """LLAMA_DEFAULT_SEED picks a seed at random."""
    return llama_sampler(Dist(seed))


def llama_sampler_init_top_k(k: int) -> llama_sampler:
    """Zero or less keeps every token."""
    return llama_sampler(TopK(k))


def llama_sampler_init_top_p(p: float, min_keep: int) -> llama_sampler:
    return llama_sampler(TopP(p, min_keep))


def llama_sampler_init_min_p(p: float, min_keep: int) -> llama_sampler:
    return llama_sampler(MinP(p, min_keep))


def llama_sampler_init_typical(p: float, min_keep: int) -> llama_sampler:
    return llama_sampler(Typical(p, min_keep))


def llama_sampler_init_top_n_sigma(n: float) -> llama_sampler:
    """Bans the tokens whose logits are more than `n` standard deviations below the best. Zero or less bans none."""
    return llama_sampler(TopNSigma(n))


def llama_sampler_init_xtc(p: float, t: float, min_keep: int, seed: int) -> llama_sampler:
    """With probability `p`, drops all but the least likely of the tokens whose probabilities reach `t`."""
    return llama_sampler(Xtc(p, t, min_keep, seed))


def llama_sampler_init_temp(t: float) -> llama_sampler:
    return llama_sampler(Temperature(t))


def llama_sampler_init_temp_ext(t: float, delta: float, exponent: float) -> llama_sampler:
    """A temperature from `t - delta` to `t + delta`, which rises with the entropy."""
    return llama_sampler(DynamicTemperature(t, delta, exponent))


def llama_sampler_init_mirostat(n_vocab: int, seed: int, tau: float, eta: float, m: int) -> llama_sampler:
    """Picks tokens whose mean surprise is `tau` bits. It learns at the rate `eta`, from the best `m` candidates."""
    return llama_sampler(Mirostat(n_vocab, seed, tau, eta, m))


def llama_sampler_init_mirostat_v2(seed: int, tau: float, eta: float) -> llama_sampler:
    """Picks tokens whose mean surprise is `tau` bits. It learns at the rate `eta`."""
    return llama_sampler(MirostatV2(seed, tau, eta))


def llama_sampler_init_adaptive_p(target: float, decay: float, seed: int) -> llama_sampler:
    """Picks tokens whose mean probability is `target`, or draws plainly if that is negative."""
    return llama_sampler(AdaptiveP(target, decay, seed))


def llama_sampler_init_infill(vocab: llama_vocab) -> llama_sampler:
    """For filling in the middle. It belongs after top-k and top-p."""
    return llama_sampler(Infill(unwrap(vocab, llama_vocab)))


def llama_sampler_init_dry(
    vocab: llama_vocab,
    n_ctx_train: int,
    dry_multiplier: float,
    dry_base: float,
    dry_allowed_length: int,
    dry_penalty_last_n: int,
    seq_breakers: Sequence[str | bytes] | None,
) -> llama_sampler:
    """Looks for repeats in the last `dry_penalty_last_n` tokens, but at most `n_ctx_train`, which -1 stands for."""
    most, last_n = integer("n_ctx_train", n_ctx_train), integer("dry_penalty_last_n", dry_penalty_last_n)
    if most < 0 or last_n < -1:
        raise ArgumentError(
            f"n_ctx_train must be at least 0 and dry_penalty_last_n -1, but they are {most} and {last_n}"
        )
    window = most if last_n == -1 else min(last_n, most)
    breakers = () if seq_breakers is None else seq_breakers
    settings = DrySettings(dry_multiplier, dry_base, dry_allowed_length, window, breakers)
    return llama_sampler(Dry(unwrap(vocab, llama_vocab), settings))


def llama_sampler_init_penalties(
    penalty_last_n: int, penalty_repeat: float, penalty_freq: float, penalty_present: float
) -> llama_sampler:
    """`penalty_last_n` is 0 for none, and -1 for every token accepted."""
    return llama_sampler(Penalties(penalty_last_n, penalty_repeat, penalty_freq, penalty_present))


def llama_sampler_init_logit_bias(n_vocab: int, logit_bias: Sequence[llama_logit_bias]) -> llama_sampler:
    biases: dict[int, float] = {}
    for entry in logit_bias:
        require_type(entry, llama_logit_bias)
        if not 0 <= entry.token < n_vocab:
            raise ArgumentError(f"there is no token {entry.token} to bias: ids run from 0 to {n_vocab - 1}")
        biases[entry.token] = biases.get(entry.token, 0.0) + entry.bias
    return llama_sampler(LogitBias(biases))


def llama_sampler_name(smpl: llama_sampler) -> str:
    """It starts with "?" if the sampler's settings make it do nothing."""
    sampler = _sampler(smpl)
    return "?" * sampler.is_idle + sampler.name


def llama_sampler_get_seed(smpl: llama_sampler) -> int:
    """The seed in use, or LLAMA_DEFAULT_SEED if the sampler draws nothing."""
    return _sampler(smpl).seed


def llama_sampler_accept(smpl: llama_sampler, token: int) -> None:
    _sampler(smpl).accept(int(token))


def llama_sampler_apply(smpl: llama_sampler, cur_p: Candidates) -> None:
    """Replaces the arrays of `cur_p`. Those that it held before are not written to."""
    sampler = _sampler(smpl)
    require_type(cur_p, Candidates, "llama_token_data_array")
    cur_p.normalize()
    sampler.apply(cur_p)


def llama_sampler_sample(smpl: llama_sampler, ctx: llama_context, idx: int) -> int:
    """Apply the sampler to llama_get_logits_ith(ctx, idx), then accept and return the token that it picks."""
    sampler, opened = _sampler(smpl), unwrap(ctx, llama_context)
    if (attached := opened.samplers.result(idx)) is None:
        with opened.core.lock.held():
            logits = opened.core.outputs.row(idx)
        return sampler.sample(logits)
    if attached.selected < 0:  # the context's own sampler only narrowed them
        return sampler.choose(replace(attached))
    token = int(attached.id[attached.selected])
    sampler.accept(token)
    return token


def llama_sampler_reset(smpl: llama_sampler) -> None:
    _sampler(smpl).reset()


def llama_sampler_clone(smpl: llama_sampler) -> llama_sampler:
    """A sampler in the same state, which the caller owns."""
    if isinstance(smpl, _CustomHandle):
        return smpl.cloned()
    if not isinstance(_sampler(smpl), Chain):
        return llama_sampler(_sampler(smpl).clone())
    twin = llama_sampler(Chain())
    for member in owned_by(smpl):
        llama_sampler_chain_add(twin, llama_sampler_clone(member))
    return twin


def llama_sampler_free(smpl: llama_sampler) -> None:
    _sampler(smpl)
    if smpl._in_chain:
        raise HandleError("this sampler belongs to a chain: free the chain, or remove the sampler from it first")
    with ExitStack() as last_first:  # all of it is done, even if a callback raises
        last_first.callback(free, smpl, llama_sampler)
        for member in reversed(list(_with_members(smpl))):
            if isinstance(member, _CustomHandle) and member.iface.free:
                last_first.callback(member.iface.free, member)


class _EmptyGrammar(Sampler):
    name = "grammar"

    def apply(self, candidates: Candidates) -> None:
        """Allows every token."""


def llama_sampler_init_grammar(
    vocab: llama_vocab, grammar_str: str | bytes, grammar_root: str | bytes
) -> llama_sampler:
    """Put it first in a chain. An empty string allows everything, and one that does not parse raises GrammarError."""
    return _grammar_sampler(vocab, grammar_str, grammar_root)


def llama_sampler_init_grammar_lazy_patterns(
    vocab: llama_vocab,
    grammar_str: str | bytes,
    grammar_root: str | bytes,
    trigger_patterns: Sequence[str | bytes],
    trigger_tokens: Sequence[int],
) -> llama_sampler:
    """The grammar applies from a trigger token on, or from the first group of a pattern that the output matches."""
    return _grammar_sampler(vocab, grammar_str, grammar_root, trigger_patterns, trigger_tokens)


def _grammar_sampler(vocab: llama_vocab, text: str | bytes, root: str | bytes, *triggers: Any) -> llama_sampler:
    from pyllama.core.grammar import Constraint, GrammarSampler

    tokens = unwrap(vocab, llama_vocab)
    if not as_text(text):
        return llama_sampler(_EmptyGrammar())
    constraint = Constraint.gbnf(as_text(text), as_text(root))
    return llama_sampler(GrammarSampler(tokens, constraint.lazy(*triggers) if triggers else constraint))


def _sampled(ctx: llama_context, i: int) -> Candidates | None:
    """What the sampler that llama_set_sampler attached made of the last batch. `i` is as in llama_get_logits_ith."""
    return unwrap(ctx, llama_context).samplers.result(i)


def llama_get_sampled_token_ith(ctx: llama_context, i: int) -> int:
    """LLAMA_TOKEN_NULL if no sampler picked one. The sampler has not yet accepted it."""
    result = _sampled(ctx, i)
    return int(result.id[result.selected]) if result and result.selected >= 0 else LLAMA_TOKEN_NULL


def llama_get_sampled_candidates_ith(ctx: llama_context, i: int) -> NDArray[np.int32] | None:
    """The tokens that the sampler left, in the order of the logits and probabilities below."""
    return result.id if (result := _sampled(ctx, i)) else None


def llama_get_sampled_logits_ith(ctx: llama_context, i: int) -> Floats | None:
    return result.logit if (result := _sampled(ctx, i)) else None


def llama_get_sampled_probs_ith(ctx: llama_context, i: int) -> Floats | None:
    """None unless the sampler worked them out."""
    return result.p if (result := _sampled(ctx, i)) and result.p.any() else None


def llama_get_sampled_candidates_count_ith(ctx: llama_context, i: int) -> int:
    return result.size if (result := _sampled(ctx, i)) else 0


def llama_get_sampled_logits_count_ith(ctx: llama_context, i: int) -> int:
    return llama_get_sampled_candidates_count_ith(ctx, i)


def llama_get_sampled_probs_count_ith(ctx: llama_context, i: int) -> int:
    return 0 if (probabilities := llama_get_sampled_probs_ith(ctx, i)) is None else len(probabilities)
