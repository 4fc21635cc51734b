"""What the kernels of scans share."""

from pyllama.backends.cpu.simd.values import F32, I32, I64, Value, load

TOKENS_AHEAD = 2  # that are prefetched: a head's rows are too far apart for the CPU to foresee


def state_of(states: Value, state_bytes: Value, state_ids: Value, token: Value) -> Value:
    """The address of a token's source or target."""
    return states + state_bytes * load(state_ids + 4 * token, I32).to(I64)


def load_columns(matrix: Value, rows: int, width: int) -> list[Value]:
    """Each column of a small matrix, as a vector."""

    def split(values: Value, count: int) -> list[Value]:
        if count % 2:
            return [values.pick(range(column, len(values), count)) for column in range(count)]
        evens, odds = (split(values.pick(range(first, len(values), 2)), count // 2) for first in (0, 1))
        return [column for pair in zip(evens, odds, strict=True) for column in pair]

    return split(load(matrix, F32, rows * width), width)
