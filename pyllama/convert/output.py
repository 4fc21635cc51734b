"""Writes a model to one file, or splits it into shards. Nothing takes its final name until all of it is written."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyllama import progress
from pyllama.convert.source import SourceModel
from pyllama.files import check_output, writing
from pyllama.ggml.gguf.reader import DEFAULT_ALIGNMENT
from pyllama.ggml.gguf.shards import shard_keys, shard_name
from pyllama.ggml.gguf.writer import PlannedFile, PlannedTensor
from pyllama.ggml.types import round_up

log = logging.getLogger(__name__)


def as_shards(
    prefix: Path, keys: Mapping[str, Any], shards: Sequence[Sequence[PlannedTensor]]
) -> dict[Path, PlannedFile]:
    count, n_tensors = len(shards), sum(map(len, shards))
    return {
        Path(shard_name(str(prefix), index, count)): PlannedFile(shard_keys(keys, index, count, n_tensors), tensors)
        for index, tensors in enumerate(shards)
    }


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


def write_files(files: Mapping[Path, PlannedFile], inputs: Sequence[Path]) -> None:
    described = {path: f"the input {path}" for path in inputs}
    for target, file in files.items():
        check_output(target, described, file.kind)
    task = f"Writing {next(iter(files)).name}"
    done, total = 0, sum(tensor.nbytes for file in files.values() for tensor in file.tensors)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        progress.report(task, done, total)

    advance(0)
    with ExitStack() as renames:
        for target, file in files.items():
            file.write(renames.enter_context(writing(target, file.kind)), advance)
