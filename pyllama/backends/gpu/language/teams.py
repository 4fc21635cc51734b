"""Sums and maxima over a team: some neighbouring threads, a power of two. The whole group must call."""

from collections.abc import Callable, Sequence

from pyllama.backends.gpu.language.flow import barrier, when
from pyllama.backends.gpu.language.memory import Buffer, shared
from pyllama.backends.gpu.language.routine import F32, I32, features, threads
from pyllama.backends.gpu.language.values import Value, maximum, ordered, quad, thread

Fold = Callable[[Value, Value], Value]
_MAX_SERIAL = 16  # values that one thread reads from shared memory


def scratch_bytes(threads: int, values: int = 1) -> int:
    """The shared memory that folding so many values at once may take."""
    return 4 * threads * values


def fold_scratch(values: int) -> Buffer:
    """That memory. Between folds a kernel may use it too."""
    return shared("fold_scratch", scratch_bytes(threads(), values))


def team_fold(values: Sequence[Value], size: int, fold: Fold) -> list[Value]:
    """Fold each of a thread's floats with those of its team. Every member gets the same bits."""
    done = 1  # each run of so many threads has its result
    while done < min(size, features().lanes):
        values, done = [fold(x, ordered("shuffle_xor", F32, x, done)) for x in values], 2 * done
    while done < size:
        scratch, span = fold_scratch(len(values)).floats, min(size, done * _MAX_SERIAL)
        with when(done == 1 or (thread() % done).equals(0)):
            for at, x in enumerate(values):
                scratch[thread() + at * threads()] = x
        barrier()
        leader, results = thread() & -span, []
        for at in range(len(values)):
            result = scratch[leader + at * threads()]
            for other in range(done, span, done):
                result = fold(result, scratch[leader + (at * threads() + other)])
            results.append(result)
        barrier()
        values, done = results, span
    return list(values)


def team_sum(x: Value, size: int) -> Value:
    return team_fold([x], size, Value.__add__)[0]


def team_max(x: Value, size: int) -> Value:
    return team_fold([x], size, maximum)[0]


def uniform(scratch: Buffer, *values: Value) -> Sequence[Value]:
    """Up to four integers that all the group's threads have alike, in a form that may steer them to a barrier.

    FXC takes whatever comes from a writable buffer to vary, but not one place in shared memory, such as `scratch`.
    """
    if not features().checks_barriers:
        return values
    barrier()
    with when(thread().equals(0)):
        scratch.quads[0] = quad(values)
    barrier()
    words = scratch.quads[0].words
    barrier()
    return [word.view(I32) for word in words[: len(values)]]
