"""The steps of hyper-connections."""

from typing import Any

from pyllama.backends.gpu.kernels import streams
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Step
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml.ops.stream_ops import MixStreams, Sinkhorn, StreamGates, token_pitch
from pyllama.ggml.tensor import Tensor


def mix_streams(node: Tensor, op: MixStreams, target: Target) -> Step:
    x, (matrix, update, gains) = node.sources[0], op.optional(node)
    return streams.mix_streams.for_each(
        node.size,
        target.features.threads,
        x=x,
        matrix=matrix,
        update=update,
        gains=gains,
        out=node,
        streams=x.shape[1],
        results=op.results(node),
        width=x.shape[2],
        matrix_pitch=token_pitch(matrix),
        gains_pitch=token_pitch(gains),
    )


def stream_weights(node: Tensor, op: StreamGates | Sinkhorn, target: Target) -> Step:
    x, scales, bases = node.sources
    own: dict[str, Any] = {"out": node, **vars(op)}
    place = {"width": x.shape[1], "part": own.pop("part"), "start": op.part * op.streams}
    kernel, count = (streams.sinkhorn, x.shape[0]) if isinstance(op, Sinkhorn) else (streams.stream_gates, node.size)
    return kernel.for_each(count, MIN_THREADS, logits={"x": x, "scales": scales, "bases": bases, **place}, **own)
