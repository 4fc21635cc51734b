"""The tensor library by itself: a gated layer with quantized weights, on the CPU and on the NumPy reference."""

import gguf
import numpy as np

from pyllama.backends.cpu import CpuBackend
from pyllama.ggml import GgmlType, Graph, ReferenceBackend, Tensor, constant, ops, placeholder

rng = np.random.default_rng(0)


def quantized(rows: int, columns: int) -> Tensor:
    weights = rng.standard_normal((rows, columns), np.float32) / columns**0.5
    return constant(gguf.quants.quantize(weights, gguf.GGMLQuantizationType.Q8_0), GgmlType.Q8_0)


x = placeholder((4, 256))
hidden = ops.activate(ops.matmul(x, quantized(512, 256)), "silu", ops.matmul(x, quantized(512, 256)))
graph = Graph([x + ops.matmul(hidden, quantized(256, 512))])  # nothing has been computed yet

feeds = {x: rng.standard_normal((4, 256))}
[fast] = CpuBackend().compile(graph).run(feeds)
[exact] = ReferenceBackend().compile(graph).run(feeds)
print(f"relative difference: {np.linalg.norm(fast - exact) / np.linalg.norm(exact):.4f}")
