"""Tensors, lazy graphs and GGUF files. This layer knows nothing of language models."""

from pyllama.ggml import ops
from pyllama.ggml.backend import Backend, Program
from pyllama.ggml.gguf.reader import GgufFile
from pyllama.ggml.graph import Graph
from pyllama.ggml.ops.reference import ReferenceBackend
from pyllama.ggml.scheduling.scheduler import BackendScheduler
from pyllama.ggml.tensor import Tensor, constant, index_input, placeholder
from pyllama.ggml.types import GgmlType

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
