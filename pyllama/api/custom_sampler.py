"""Samplers that are written in Python."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self, cast

from pyllama.api.handles import unwrap
from pyllama.api.sampler_handle import llama_sampler
from pyllama.core.sampling.base import Sampler, integer
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.tokenizer.vocab import as_text
from pyllama.errors import ArgumentError, HandleError, UnsupportedError
from pyllama.runtime.params import require_type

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


class CustomHandle(llama_sampler):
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
            return CustomHandle(self.iface, None)
        twin = self.iface.clone(self)
        if not isinstance(twin, llama_sampler) or twin is self or twin._in_chain:
            raise HandleError(f"the clone callback must return a new llama_sampler, but returned {twin!r:.80}")
        return twin


class _CallbackSampler(Sampler):
    def __init__(self, handle: CustomHandle) -> None:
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


def llama_sampler_init(iface: llama_sampler_i, ctx: Any) -> CustomHandle:
    """A sampler made of callbacks. `ctx` is any object, or None."""
    require_type(iface, llama_sampler_i)
    _required_apply(iface)
    for known in fields(iface):
        callback = getattr(iface, known.name)
        if callback is not None and not callable(callback):
            raise ArgumentError(f"llama_sampler_i.{known.name} must be a function or None, but is {callback!r:.80}")
        if callback is not None and known.name.startswith("backend_"):
            log.info("%s has no effect here: samplers always run through apply", known.name)
    return CustomHandle(iface, ctx)
