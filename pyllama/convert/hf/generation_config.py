"""The keys that a checkpoint's generation_config.json gives: sampling defaults, and tokens that are never sampled."""

from pathlib import Path
from typing import Any

import numpy as np

from pyllama.convert.json_files import read_json
from pyllama.core.tokenizer.encoder import KEY
from pyllama.errors import ModelFileError, file_errors
from pyllama.ggml.gguf.metadata import Metadata

_NAME = "generation_config.json"
# The ends of the GGUF keys. The file uses the same names, except for `_OTHER_NAMES`, in order of preference.
_INTEGERS = ("top_k", "penalty_last_n", "mirostat")
_NUMBERS = ("top_p", "min_p", "xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta")
_OTHER_NAMES = {"temp": ("temperature",), "penalty_repeat": ("penalty_repeat", "repetition_penalty")}


def read_generation_config(folder: Path) -> Metadata:
    """Empty if there is none. A null counts as a missing key."""
    return Metadata({key: value for key, value in read_json(folder / _NAME).items() if value is not None})


def generation_keys(folder: Path, n_tokens: int) -> dict[str, Any]:
    """The GGUF keys, with their prefixes."""
    given = read_generation_config(folder)
    with file_errors(folder / _NAME):
        return _sampling_keys(given) | _suppression_keys(given, n_tokens)


def _sampling_keys(given: Metadata) -> dict[str, Any]:
    keys: dict[str, Any] = {"sequence": given.string("sequence")} if "sequence" in given else {}
    for key in (*_INTEGERS, *_NUMBERS, *_OTHER_NAMES):
        if name := next(filter(given.__contains__, _OTHER_NAMES.get(key, [key])), None):
            value = given.number(name)
            keys[key] = np.int32(np.clip(value, -1, 2**31 - 1)) if key in _INTEGERS else value
    return {f"general.sampling.{key}": value for key, value in keys.items()}


def _suppression_keys(given: Metadata, n_tokens: int) -> dict[str, Any]:
    listed = given.get("suppress_tokens", [])
    if not isinstance(listed, list) or any(type(token) is not int for token in listed):
        raise ModelFileError(f"suppress_tokens must list token ids, but is {listed!r:.60}")
    tokens = [token for token in listed if 0 <= token < n_tokens]  # no other can be sampled
    return {f"{KEY}.suppress_tokens": np.array(tokens, np.int32)} if tokens else {}
