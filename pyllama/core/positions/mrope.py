"""M-RoPE: each pair of a head is rotated by a token's time, its row or its column. For text the three are one."""

from typing import Any, NamedTuple, Self

import numpy as np

from pyllama.core.hparams import require_setting
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array

USUAL_ORDER = "tyxz"


class MRope(NamedTuple):
    """M-RoPE's sections: which pairs of a head follow which position."""

    row_pairs: int
    column_pairs: int
    time_pairs: int
    interleaved: bool  # the axes take turns, and do not each have a run of pairs
    has_time_last: bool = False  # embeddings are rotated by their fourth run of positions, in place of the first

    @classmethod
    def read(cls, metadata: Metadata, arch: str, *, interleaved: bool) -> Self:
        key = f"{arch}.rope.dimension_sections"
        sections = metadata.numbers(key)
        is_counts = sections.dtype.kind in "iu" and len(sections) >= 3 and sections.min() >= 0
        rotated = metadata.integer(f"{arch}.rope.dimension_count", 2**31)
        if not is_counts or (sections[3:].any() and 2 * sum(sections[:3].tolist()) < rotated):  # a fourth gets pairs
            raise ModelFileError(f"the key {key} must count the pairs of three axes, but is {sections!r:.60}")
        time, rows, columns = sections[:3].tolist()
        require_setting(metadata, key := f"{arch}.rope.section_order", USUAL_ORDER, "zyxt")
        return cls(rows, columns, time, interleaved, metadata.get(key) == "zyxt")

    @classmethod
    def read_if_any(cls, metadata: Metadata, arch: str) -> Self | None:
        """For an architecture of which only the models that see have sections."""
        sections = metadata.numbers(f"{arch}.rope.dimension_sections", np.zeros(1))
        return cls.read(metadata, arch, interleaved=False) if sections.any() else None

    def of_pairs(self, n_pairs: int) -> Array:
        """0 for time, 1 for the row and 2 for the column. Pairs that are left over go by time."""
        axes = np.zeros(n_pairs, int)
        if self.interleaved:
            axes[1 : 3 * self.row_pairs : 3], axes[2 : 3 * self.column_pairs : 3] = 1, 2
        else:
            columns = self.time_pairs + self.row_pairs
            axes[self.time_pairs : columns], axes[columns : columns + self.column_pairs] = 1, 2
        return axes


def mrope_keys_from_hf(config: Metadata, default: tuple[int, ...]) -> dict[str, Any]:
    sections = hf_rope_parameters(config)[1].get("mrope_section", default)
    is_listed = isinstance(sections, list | tuple) and len(sections) == 3
    if not is_listed or not all(type(pairs) is int and 0 <= pairs < 2**31 for pairs in sections):
        raise ModelFileError(f"mrope_section must have three integers, but is {sections!r:.60}")
    return {"rope.dimension_sections": np.array([*sections, 0], np.int32)}
