"""Chooses a repository's model, projector and MTP layer by the names of its files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from pyllama.ggml.gguf.shards import shard_names

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
# By llama.cpp's convention these mark side files, and only in lower case.
_SIDE_FILE = re.compile(r"mmproj|imatrix|(?:(?<!no)mtp|dflash|dspark|eagle3)-")
# Other publishers' words for side files, in a name or a folder. A whole model can have one too.
_SIDE_WORD = re.compile(
    r"(?:^|[-._/])(?:(?<!no[-_])mtp|dflash\d*|dspark|eagle-?3|draft(?:er)?|speculative|mmproj|vocoder|tokenizer)[-._/]",
    re.IGNORECASE,
)
_MTP_LAYER = re.compile(r"(?:.*[-._])?mtp-(?!.*-\d{5}-of-\d{5}\.).*\.gguf")
_PROJECTOR = re.compile(r".*mmproj.*\.gguf")


def _has_word(file: str, word: str) -> bool:
    return bool(re.search(rf"(^|[-._/]){re.escape(word)}[-.]", file, re.IGNORECASE))


def _bits(file: str) -> int:
    """About how many a weight has, by the name of the file's type."""
    found = re.findall(r"[-._](?:I?Q|TQ|B?F|MXFP|NVFP)(\d+)", file, re.IGNORECASE)
    return int(found[-1]) if found else 0


def _models(files: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    """The first shard of each. Beside plain names, one with a side file's word counts only if it is about as large."""

    def weights(file: str) -> float:
        return sum(sizes.get(shard, 0) for shard in shard_names(file)) / (_bits(file) or 8)

    firsts = [file for file in files if file.endswith(".gguf") and not _LATER_SHARD.search(file)]
    named = [file for file in firsts if not _SIDE_FILE.search(file.rpartition("/")[2])]
    plain = {file for file in named if not _SIDE_WORD.search(file)}
    if not plain:
        return named
    smallest = min(map(weights, plain))
    return [file for file in named if file in plain or 0 < smallest < 2 * weights(file)]


def choose_gguf(files: Sequence[str], quant: str | None, sizes: Mapping[str, int] | None = None) -> str | None:
    """The model with `quant` as a whole word of its name. Without one: Q4_K_M, or Q8_0, or else the first."""
    models = _models(files, sizes or {})
    for tag in [quant] if quant else _PREFERRED_QUANTS:
        for file in models:
            if _has_word(file, tag):
                return file
    return models[0] if models and not quant else None


def _choose_beside(files: Sequence[str], kind: re.Pattern[str], model: str | None, quant: str | None) -> str | None:
    """A file in the model's folder or else above it: that of `quant`, or else the nearest in bits."""
    folders = PurePosixPath(model).parents if model else None
    paths = [path for path in map(PurePosixPath, files) if kind.fullmatch(path.name)]
    bits = _bits(f"-{quant}" if quant else model or "-Q8_0")

    def distance(path: PurePosixPath) -> tuple[int, bool, int]:
        is_named = bool(quant and _has_word(str(path), quant))
        return -len(path.parts) if folders else 0, not is_named, abs(_bits(path.name) - bits)

    best = min((path for path in paths if not folders or path.parent in folders), key=distance, default=None)
    return str(best) if best else None


def choose_mtp_layer(files: Sequence[str], model: str | None, quant: str | None = None) -> str | None:
    return _choose_beside(files, _MTP_LAYER, model, quant)


def choose_projector(files: Sequence[str], model: str) -> str | None:
    return _choose_beside(files, _PROJECTOR, model, None)
