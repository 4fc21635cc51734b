"""The op cases of hyper-connections."""

from pyllama.ggml.ops.stream_ops import Sinkhorn, StreamGates, mix_streams, stream_weights, sum_streams


def mixed_streams(c):
    """Widths with and without a tail, and weights by token and for all."""
    results = []
    for tokens, streams, width in ((1, 4, 256), (37, 3, 75), (2, 1, 5)):
        x, update = c.floats(tokens, streams, width), c.floats(tokens, width)
        results += [sum_streams(x, c.floats(tokens, 2, streams)), sum_streams(x, c.floats(2 * streams))]
        for rows in ((tokens,), ()):
            gains, matrix = c.floats(*rows, streams), c.floats(*rows, streams * streams)
            results += [sum_streams(x, gains), mix_streams(x, update, gains), mix_streams(x, update, gains, matrix)]
    return results


def weights_of_streams(c):
    results = []
    for tokens, n, matrix in (
        (1, 4, Sinkhorn(4, 1, 0.01, transposed=True)),
        (70, 4, Sinkhorn(4, 20, 1e-6, transposed=True)),
        (5, 3, Sinkhorn(3, 3, 0.01, transposed=False, limit=0.5)),
    ):
        logits = c.floats(tokens, n * (2 + n)), c.vector(3), c.vector(n * (2 + n))
        results += [stream_weights(*logits, op) for op in (StreamGates(n, 0, 1, 0.1), StreamGates(n, 1, 2, 0), matrix)]
    return results


CASES = {"mixed_streams": mixed_streams, "weights_of_streams": weights_of_streams}
