"""A model in several GGUF files. The first has the keys, and each has some of the tensors."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.errors import ArgumentError, ModelFileError
from pyllama.files import StrPath
from pyllama.files.watched import FileStamp
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.reader import GgufFile
from pyllama.ggml.tensor import Tensor

_NUMBER, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.ASCII | re.DOTALL)


def shard_name(prefix: str, index: int, count: int) -> str:
    """`index` counts from zero."""
    return f"{prefix}-{index + 1:05}-of-{count:05}.gguf"


def shard_names(name: str) -> list[str]:
    """Those of all the shards, if `name` is one's; otherwise `name` alone."""
    match = _SHARD_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [shard_name(match[1], index, int(match[3])) for index in range(int(match[3]))]


def shard_keys(keys: Mapping[str, Any], index: int, count: int, n_tensors: int) -> dict[str, Any]:
    if count >= 2**16:
        raise ArgumentError(f"that would make {count} shards, but the limit is {2**16 - 1}")
    own = {_NUMBER: np.uint16(index), _TENSORS: np.int32(n_tensors), _COUNT: np.uint16(count)}
    return {**keys, **own} if index == 0 else own


def _count(file: GgufFile) -> int:
    return max(1, file.metadata.integer(_COUNT, 1))  # a merged file may say 0


class Shards:
    """The keys and tensors of a whole model. `paths` is any one of its files, or else all of them in order."""

    def __init__(self, paths: Sequence[StrPath], *, use_mmap: bool = True) -> None:
        given = [GgufFile(path, use_mmap=use_mmap) for path in paths]
        self.files = _with_siblings(given[0], use_mmap) if len(given) == 1 else given
        self.path = self.files[0].path
        self.tensors: dict[str, Tensor] = {}
        for index, file in enumerate(self.files):
            found = file.metadata.integer(_NUMBER, 0) if _count(file) > 1 else 0, _count(file)
            if found != (index, len(self.files)):
                raise ModelFileError(
                    f"{file.path} should be shard {index + 1} of {len(self.files)}, "
                    f"but says that it is {found[0] + 1} of {found[1]}"
                )
            if twice := self.tensors.keys() & file.tensors.keys():
                raise ModelFileError(f"{file.path} has {min(twice)}, which an earlier shard has too")
            self.tensors |= file.tensors
        for file in self.files if len(self.files) > 1 else ():
            if (expected := file.metadata.integer(_TENSORS, len(self.tensors))) != len(self.tensors):
                raise ModelFileError(
                    f"{file.path} is from a model of {expected} tensors, but the shards have {len(self.tensors)}"
                )
        first = self.files[0].typed_keys
        self.typed_keys = {key: value for key, value in first.items() if key not in (_NUMBER, _COUNT, _TENSORS)}
        self.metadata = Metadata(first)

    def stamps(self) -> dict[Path, FileStamp | None]:
        """Each file's stamp, or None if the file is so new that another write might have left it the same."""
        sources = (file.source for file in self.files)
        return {source.path.absolute(): source.stamp if source.has_final_stamp else None for source in sources}


def _with_siblings(file: GgufFile, use_mmap: bool) -> list[GgufFile]:
    count = _count(file)
    if count == 1:
        return [file]
    paths = [file.path.with_name(name) for name in shard_names(file.path.name)]
    if len(paths) != count:
        ending = shard_name("", file.metadata.integer(_NUMBER, 0), count)
        raise ModelFileError(f"{file.path} is one of {count} shards; to find the others, its name must end in {ending}")
    if missing := [path for path in paths if not path.exists()]:
        more = f", and so are {len(missing) - 1} more" if missing[1:] else ""
        raise ModelFileError(f"the shard {missing[0]} is missing{more}")
    return [file if path == file.path else GgufFile(path, use_mmap=use_mmap) for path in paths]
