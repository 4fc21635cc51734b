"""Writes a model to one file or to shards. Nothing takes its final name until all of it is written."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pyllama import progress
from pyllama.files import check_output, writing
from pyllama.ggml.gguf.shards import shard_keys, shard_name
from pyllama.ggml.gguf.writer import PlannedFile, PlannedTensor


def as_shards(
    prefix: Path, keys: Mapping[str, Any], shards: Sequence[Sequence[PlannedTensor]]
) -> dict[Path, PlannedFile]:
    count, n_tensors = len(shards), sum(map(len, shards))
    return {
        Path(shard_name(str(prefix), index, count)): PlannedFile(shard_keys(keys, index, count, n_tensors), tensors)
        for index, tensors in enumerate(shards)
    }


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
