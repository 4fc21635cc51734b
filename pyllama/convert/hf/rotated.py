"""Checkpoints whose weights are rotated by a Hadamard transform, as their hadamard_packing.json describes."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.convert.json_files import read_json
from pyllama.core.architecture import Architecture
from pyllama.core.hadamard import EMBEDDINGS, KEY, read_rotations
from pyllama.core.hparams import require_setting
from pyllama.core.weights import ByColumns
from pyllama.errors import LlamaError, ModelFileError, UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

MANIFEST = "hadamard_packing.json"
_ROLES = ("fold-before-matmul", "inverse-after-lookup")


def _of_all_experts(name: str) -> str:
    return re.sub(r"(\.experts)\.\d+\.", r"\1.", name)


class Manifest:
    """Follows which of a file's tensors come from rotated ones, and then gives the keys that say so."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._path, self._architecture = folder / MANIFEST, architecture
        try:
            self._keys, self._roles = self._parsed(Metadata(read_json(self._path)))
        except LlamaError as error:
            raise type(error)(f"{self._path}: {error}") from None
        self._unused = set(self._roles)
        self._rotated: list[str] = []

    def _parsed(self, given: Metadata) -> tuple[dict[str, Any], dict[str, str]]:
        transform, records = given.get("transform"), given.get("tensors")
        if not (
            isinstance(transform, dict) and isinstance(records, list) and all(isinstance(r, dict) for r in records)
        ):
            raise ModelFileError("it must have an object under transform, and a list of them under tensors")
        transform, roles = Metadata(transform), {}
        for section, key, *supported in (
            (given, "schema_version", 1, 2, 3),
            (given, "kind", "hadamard-weight-fold"),
            (given, "status", "requires-matching-runtime"),
            (transform, "name", "normalized-signed-sylvester-walsh-hadamard"),
        ):
            require_setting(Metadata({key: section.get(key, "missing")}), key, *supported)
        for record in map(Metadata, records):
            require_setting(record, "axis", -1)
            require_setting(record, "role", *_ROLES)
            name = record.string("name")
            roles[self._architecture.declared_name(name) or name] = record.string("role", _ROLES[0])
        is_tied = given.flag("tied_output", False)
        keys: dict[str, Any] = {"version": 1 + is_tied, "block_size": transform.count("block_size")}
        keys |= {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
        keys |= {"sign_mode": transform.string("sign_mode")} | ({"tied_output": True} if is_tied else {})
        return keys | (_sign_keys(given.get("signs")) if keys["sign_mode"] == "explicit" else {}), roles

    def rotates(self, tensor: str, sources: Sequence[str]) -> bool:
        """Whether a file's tensor is rotated, given the declared names of those that it is made from."""
        listed = [next((one for one in (name, _of_all_experts(name)) if one in self._roles), None) for name in sources]
        if not any(listed):
            return False
        if {self._roles.get(name or "") for name in listed} != {_ROLES[tensor == EMBEDDINGS]}:
            raise UnsupportedError(f"{self._path} must give all of {tensor} the role {_ROLES[tensor == EMBEDDINGS]}")
        self._unused.difference_update(listed)
        self._rotated.append(tensor)
        return True

    def leave_columns(self, arrange: ByColumns, width: int) -> None:
        """A rotation has mixed the columns that conversion would reorder, so the input is reordered as it runs."""
        columns = np.arange(width, dtype=np.float32)
        if (arrange.arrange(columns) != columns).any():
            self._keys["gdn_v_grouped"] = True

    def keys(self, others: dict[str, Any], tensors: Collection[Tensor]) -> dict[str, Any]:
        if self._unused:
            raise ModelFileError(f"{self._path} names {min(self._unused):.80}, which the model has no use for")
        own = self._keys | {"weight_names": [name for name in self._rotated if name != EMBEDDINGS]}
        own |= {"inverse_weight_names": [EMBEDDINGS]} if EMBEDDINGS in self._rotated else {}
        keys = {f"{KEY}.{key}": value for key, value in own.items()}
        read_rotations(
            Metadata(others | keys), {tensor.name: tensor for tensor in tensors}
        )  # refuses what could not run
        return keys


def _sign_keys(signs: object) -> dict[str, Any]:
    rows = list(signs.values()) if isinstance(signs, dict) else []
    if not rows or not all(isinstance(row, list) and all(sign in (1, -1) for sign in row) for row in rows):
        raise ModelFileError("signs must have a list of 1 and -1 for each width")
    rows.sort(key=len)
    return {
        "sign_widths": np.array(list(map(len, rows)), np.int32),
        "sign_values": np.concatenate(rows).astype(np.int32),
    }
