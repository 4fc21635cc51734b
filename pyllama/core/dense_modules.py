"""sentence-transformers' Dense and Normalize modules, which project a model's embeddings after pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyllama.core.builder import RowBuilder
from pyllama.core.weights import Layer, Matrix, TensorSpec
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata

STEPS_KEY = "dense_steps"
FIRST_MATRIX = 2  # the number in its name, after the folder 2_Dense
NORMALIZE = "normalize"
ACTIVATIONS: dict[str, ops.Activation] = {
    "tanh": "tanh",
    "relu": "relu",
    "gelu": "gelu_erf",
    "silu": "silu",
    "sigmoid": "sigmoid",
}
_USUAL_STEPS = ("dense_2", "dense_3")  # llama.cpp applies whichever of them a file has
_LEAST_SQUARE = 1e-24  # keeps a vector of zeros as it is


@dataclass(frozen=True)
class DenseModules:
    """Each step is a matrix's name, an activation or NORMALIZE. Without any, embeddings stay as they are."""

    steps: Sequence[str]
    specs: Sequence[TensorSpec]
    width: int  # of the result

    @classmethod
    def read(
        cls, metadata: Metadata, arch: str, width: int, tensors: Mapping[str, Tensor], projection: str | None = None
    ) -> Self:
        """The tensors give the widths, since each architecture of llama.cpp's has other keys for them.

        An architecture's own `projection` goes first. In llama.cpp it precedes pooling, which comes to the same.
        """
        key, specs = f"{arch}.{STEPS_KEY}", []
        usual = [name for name in _USUAL_STEPS if f"{name}.weight" in tensors]
        own = [projection] if projection and f"{projection}.weight" in tensors else []
        for step in (steps := [*own, *(metadata.strings(key) if key in metadata else usual)]):
            if step.startswith("dense_") or step in own:
                found = tensors.get(f"{step}.weight")
                rows = found.size // found.shape[-1] if found else width
                specs += Matrix(rows, width).tensor_specs("", step, "")
                width = rows
            elif step != NORMALIZE and step not in ACTIVATIONS:
                raise UnsupportedError(f"{key} has the step {step!r:.60}, which is unknown")
        return cls(steps, specs, width)

    def project(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        for step in self.steps:
            if step == NORMALIZE:
                x = ops.rms_norm(x, constant(np.full(x.shape[1], x.shape[1] ** -0.5, np.float32)), _LEAST_SQUARE)
            elif step in ACTIVATIONS:
                x = ops.activate(x, ACTIVATIONS[step])
            else:
                x = g.linear(x, getattr(w, step))
        return x
