"""Opens LoRA adapters, and sets them and control vectors on a context."""

from collections.abc import Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from pyllama.backends.cpu import CpuBackend
from pyllama.core.adapters import Lora
from pyllama.core.loading.adapter_files import load_lora
from pyllama.core.model import Model
from pyllama.core.running.context import Context
from pyllama.errors import ArgumentError, UnsupportedError, freeing_on_failure
from pyllama.files import StrPath
from pyllama.ggml import constant
from pyllama.runtime.params import checked_path, finite_floats


@freeing_on_failure
def open_lora(model: Model, path: StrPath | bytes, *, allow_alora: bool = False) -> Lora:
    """Load a GGUF adapter. `allow_alora` is for a caller that will set it only from its invocation tokens on."""
    lora = load_lora(checked_path(path), model, CpuBackend())
    if lora.invocation and not allow_alora:
        raise UnsupportedError(
            f"{checked_path(path)} is an activated LoRA (aLoRA), which must apply only from its invocation tokens on; "
            "that takes llama_set_adapters_lora in the flat API"
        )
    return lora


def set_loras(context: Context, loras: Sequence[Lora], scales: Sequence[float] | None) -> None:
    """Replace the context's LoRA adapters with these, each at its scale."""
    factors = finite_floats("scales", () if scales is None else scales)
    if factors.shape != (len(loras),):
        raise ArgumentError(f"there are {len(loras)} adapters, but the scales are {scales!r:.60}")
    scaled = tuple((lora, scale) for lora, scale in zip(loras, factors.tolist(), strict=True) if scale)
    with context.lock.held():
        context.adapt(replace(context.adapters, loras=scaled))


def set_control_vector(context: Context, data: ArrayLike | None, n_embd: int, il_start: int, il_end: int) -> None:
    """Add a row of `data`, which starts with layer 1, to each layer from `il_start` to `il_end`. None removes them."""
    hp, directions = context.model.hparams, {}
    if data is not None:
        values = finite_floats("the control vector", data)
        if n_embd != hp.n_embd:
            raise ArgumentError(f"the control vector is {n_embd} wide, but the model is {hp.n_embd}")
        if values.size % n_embd or values.size > hp.n_layer * n_embd or values.shape[1:] not in ((), (n_embd,)):
            raise ArgumentError(f"the control vector's shape {values.shape} is not up to {hp.n_layer} rows of {n_embd}")
        rows = enumerate(values.reshape(-1, n_embd)[: hp.n_layer - 1], start=1)
        directions = {layer: constant(row) for layer, row in rows if il_start <= layer <= il_end and row.any()}
    with context.lock.held():
        context.adapt(replace(context.adapters, directions=directions))
