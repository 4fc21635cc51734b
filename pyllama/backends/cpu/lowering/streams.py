"""Steps that mix several residual streams."""

from typing import Any

from pyllama.backends.cpu import specs
from pyllama.backends.cpu.plan import KernelCall, Lowering, Rules
from pyllama.ggml.ops import stream_ops
from pyllama.ggml.tensor import Tensor


def _mix_streams(to: Lowering, node: Tensor, op: stream_ops.MixStreams) -> KernelCall:
    x, (matrix, update, gains) = node.sources[0], op.optional(node)
    return to.over_rows(
        "streams.mix_streams",
        specs.MixSpec(op.has_matrix, op.has_update),
        x,
        x=x,
        streams=x.shape[1],
        results=op.results(node),
        width=x.shape[2],
        matrix=matrix,
        matrix_stride=4 * stream_ops.token_pitch(matrix),
        update=update,
        gains=gains,
        gains_stride=4 * stream_ops.token_pitch(gains),
        out=node,
    )


def _stream_weights(to: Lowering, node: Tensor, op: stream_ops.StreamGates | stream_ops.Sinkhorn) -> KernelCall:
    (x, scales, bases), start = map(to.address, node.sources), 4 * op.part * op.streams
    own: dict[str, Any] = {"x": x + start, "scale": scales + 4 * op.part, "bases": bases + start, "out": node}
    own |= {"x_stride": 4 * node.sources[0].shape[1], "out_stride": 4 * node.shape[1]}
    if isinstance(op, stream_ops.StreamGates):
        return to.over_rows("streams.gates", op.streams, node, factor=op.factor, shift=op.shift, **own)
    own |= {"iterations": op.iterations, "epsilon": op.epsilon, "limit": op.limit}
    return to.over_rows("streams.sinkhorn", specs.SinkhornSpec(op.streams, op.transposed), node, **own)


RULES: Rules = {
    stream_ops.MixStreams: _mix_streams,
    stream_ops.StreamGates: _stream_weights,
    stream_ops.Sinkhorn: _stream_weights,
}
