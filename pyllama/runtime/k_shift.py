"""The K-shift, which moves cached cells to other positions."""

from collections.abc import Callable

from pyllama.core.positions.rope import KShift
from pyllama.core.running.context import Context
from pyllama.errors import ArgumentError, UnsupportedError


def k_shift(context: Context, seq_id: int, bounds: tuple[int, int], change: Callable[[int], int]) -> None:
    """Change a sequence's positions within `bounds`, and rotate its keys to match. Hold the context's lock."""
    architecture = context.model.architecture
    if not context.can_shift:
        cause = "its positions are learned"
        if context.cache.groups_cells:
            cause = "it compresses tokens in groups"
        elif context.has_relative_positions:
            cause = "its windowed layers drop older cells, unless swa_full is set"
        raise UnsupportedError(f"the cache of a {architecture.name} model cannot be shifted: {cause}")

    def checked(position: int) -> int:
        if (changed := change(position)) >= architecture.n_positions:
            last = architecture.n_positions - 1
            raise ArgumentError(f"position {position} would become {changed}, but the last there can be is {last}")
        return changed

    rotations = {
        one: KShift.of(one, architecture.rope_style, context.model.tensors) for one in set(context.ropes) if one
    }
    context.cache.move(seq_id, bounds, checked, [rotations[one] if one else None for one in context.ropes])
