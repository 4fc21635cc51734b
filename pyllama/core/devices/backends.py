"""A context's backends: the CPU's, and one for each device that has part of its model."""

from collections.abc import Collection, Mapping, Sequence

from pyllama.core.devices.placement import ContextBudget, is_remote
from pyllama.core.model import Model
from pyllama.errors import OutOfMemoryError
from pyllama.ggml import Backend, BackendScheduler, GgmlType, Graph, Tensor
from pyllama.ggml.backend import Device, QueuedBackend, VaryingProgram
from pyllama.ggml.types import Shape, ceil_div, round_up

_PARTS_FOR_A_RANK, _MIN_PART = 4, 128  # fewer tokens would not repay reading the weights


class Backends:
    """The backends that a context allocates on, and the scheduler that compiles its graphs for them."""

    def __init__(self, host: Backend, model: Model, budget: ContextBudget) -> None:
        self._placement, self._offload_kqv = model.placement, budget.offload_kqv
        self._own: dict[Device | None, Backend] = {}
        if model.placement.devices:
            from pyllama.core.devices.watch import watched_backends

            self._own.update(watched_backends(model, budget).items())
        self._own[None] = host
        self.queued = [own for own in self._own.values() if isinstance(own, QueuedBackend)]
        self._scheduler = BackendScheduler(list(self._own.values()))

    def compile(self, graph: Graph) -> VaryingProgram:
        return self._scheduler.compile_varying(graph)

    def prepare(self, *, batched: bool) -> None:
        """Called before a program is made. `batched` is for a prompt, and not a single token."""

    def pipelined_size(self, n_tokens: int) -> int:
        """Of micro-batches. Ranks are idle until the first reaches them and after the last, so each gets several."""
        return round_up(ceil_div(n_tokens, _PARTS_FOR_A_RANK * (len(self.queued) + 1)), _MIN_PART)

    def finish(self) -> None:
        """Wait for programs whose results nobody has waited for, and raise their failures."""
        for backend in self.queued:
            backend.finish()

    def abandon(self) -> None:
        for backend in self.queued:
            backend.abandon()

    def cells(self, layer: int, shape: Shape, type: GgmlType) -> Tensor:
        """Zeros for a layer's keys or values."""
        site = self._placement.of_cache(layer)
        if site and (self._offload_kqv or is_remote(site)):
            return self._own[site].zeros(shape, type)
        try:
            return self._own[None].zeros(shape, type)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"the KV cache does not fit, but a smaller n_ctx (-c) may: {error}") from error

    def states(self, layer: int, shape: Shape, type: GgmlType) -> Tensor:
        """Zeros for its recurrent states, which its weights are used between."""
        return self._own[self._placement.of_states(layer)].zeros(shape, type)

    @property
    def head(self) -> Backend | None:
        """That of the device in this process that computes the logits, if there is one."""
        site = self._placement.head
        return self._own[site] if site and not is_remote(site) else None

    def holding(self, weight: Tensor) -> Backend:
        return next((own for own in self._own.values() if own.holds(weight.storage)), self._own[None])


def load_at(sites: Mapping[Tensor, Device | None], matrices: Collection[Tensor], host: Backend) -> dict[Tensor, Tensor]:
    """Each tensor, as its device holds it."""
    loaded: dict[Tensor, Tensor] = {}
    for device in dict.fromkeys(sites.values()):
        own: Sequence[Tensor] = [tensor for tensor, site in sites.items() if site is device]
        backend = device.backend() if device else host
        loaded.update(zip(own, backend.load(own, matrices), strict=True))
        if isinstance(backend, QueuedBackend):
            backend.finish()
    return loaded
