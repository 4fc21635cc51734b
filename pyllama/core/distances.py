"""What attention needs in order to weigh a key by its distance from the query."""

import numpy as np

from pyllama.core.batch import Batch
from pyllama.core.memory.pages import PageTable
from pyllama.ggml.types import Array, Floats, Shape


def alibi_slopes(heads: int, max_bias: float) -> Floats:
    """A power of two of heads fall evenly to 2**-max_bias. Any others lie halfway between those, from the steepest."""
    regular = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(regular) + 1, np.arange(heads - regular) + 0.5])
    slopes: Floats = np.exp2(-max_bias * steps / regular).astype(np.float32)
    return slopes


def cell_positions(batch: Batch, pages: PageTable, table: list[int], shape: Shape) -> Array:
    """For each row of the page tables, which `table` gives for each token, the position of each cell."""
    positions = np.zeros(shape, np.int32)
    for row, members in dict(zip(table, batch.sequences, strict=True)).items():
        cells = pages.cells(members[0])
        positions[row, : len(cells)] = [cell.position for cell in cells]
    return positions
