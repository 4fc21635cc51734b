"""Tensors, lazy graphs and GGUF files. This layer knows nothing of language models."""

from typing import TYPE_CHECKING

from pyllama.ggml import ops
from pyllama.ggml.backend import Backend, Program
from pyllama.ggml.gguf.reader import GgufFile
from pyllama.ggml.graph import Graph
from pyllama.ggml.scheduling.scheduler import BackendScheduler
from pyllama.ggml.tensor import Tensor, constant, index_input, placeholder
from pyllama.ggml.types import GgmlType

if TYPE_CHECKING:
    from pyllama.ggml.ops.reference import ReferenceBackend
else:

    def __getattr__(name: str) -> type:
        """The reference backend imports every op, which running a model does not need."""
        if name != "ReferenceBackend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pyllama.ggml.ops.reference import ReferenceBackend

        return ReferenceBackend


__all__ = [
    "Backend",
    "BackendScheduler",
    "GgmlType",
    "GgufFile",
    "Graph",
    "Program",
    "ReferenceBackend",
    "Tensor",
    "constant",
    "index_input",
    "ops",
    "placeholder",
]
