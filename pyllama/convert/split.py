"""Divides a model among files, and joins such files again."""

import logging
from dataclasses import dataclass
from pathlib import Path

from pyllama.convert.output import as_shards
from pyllama.convert.source import SourceModel
from pyllama.ggml.gguf.reader import DEFAULT_ALIGNMENT
from pyllama.ggml.gguf.writer import PlannedFile, PlannedTensor
from pyllama.ggml.types import round_up

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitOptions:
    max_tensors: int = 128
    max_bytes: int | None = None  # of tensor data; in place of max_tensors
    keys_alone: bool = False  # the first shard has no tensors


def _copies(source: SourceModel) -> list[PlannedTensor]:
    return [PlannedTensor.copy_of(entry.tensor, entry.name) for entry in source.entries]


def plan_merge(source: SourceModel, target: Path) -> dict[Path, PlannedFile]:
    return {target: PlannedFile(source.keys, _copies(source))}


def plan_split(source: SourceModel, prefix: Path, options: SplitOptions) -> dict[Path, PlannedFile]:
    shards: list[list[PlannedTensor]] = [[]]
    limit, filled = options.max_bytes or options.max_tensors, 0
    for tensor in _copies(source):
        size = round_up(tensor.nbytes, DEFAULT_ALIGNMENT) if options.max_bytes else 1
        if size > limit:
            log.warning("%s alone has %d bytes, so its shard is over the limit", tensor.name, size)
        if shards[-1] and filled + size > limit:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += size
    return as_shards(prefix, source.keys, [[], *shards] if options.keys_alone else shards)
