"""Weights that a file stores rotated by a Hadamard transform, as its `prism.hadamard.*` keys describe.

A matrix W is stored as W·D·H. D is a diagonal of signs, and H is the normalized Walsh-Hadamard matrix of each block of
columns. Both are their own inverses, so a product's input takes D and then H, and a looked-up row takes H and then D.
"""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.extent import signature
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import row_constant

KEY = "prism.hadamard"
EMBEDDINGS, OUTPUT = "token_embd.weight", "output.weight"
_MAX_DENSE_BLOCK = 256  # a larger block takes butterflies too, so that the matrix is a small constant on any device
_ROTATABLE = re.compile(
    r"output\.weight|blk\.[0-9]+\."
    r"(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out)\.weight"
)


@cache
def _sylvester(size: int, block: int) -> Tensor:
    """The Hadamard matrix of that size, with the normalization of a whole block."""
    matrix = np.full((1, 1), block**-0.5)
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return constant(matrix)


@lru_cache(maxsize=32)  # shared by the layers of a graph
def _butterfly(n_rows: int, distance: int, key: Hashable) -> tuple[Tensor, Tensor]:
    """Each row's own sign, and its partner. `key` tells apart equal numbers of rows that vary in different ways."""
    rows = np.arange(n_rows)
    signs = np.where(rows & distance, -1.0, 1.0)[:, None]
    return row_constant(signs, n_rows), row_constant(rows ^ distance, n_rows, n_rows)


@dataclass(frozen=True, eq=False)
class HadamardRotation:
    """The transform that goes with a rotated weight."""

    block: int
    signs: Tensor | None
    # Key heads, and value heads for each, if the input has its value heads dealt out but the columns are grouped.
    heads: tuple[int, int] | None = None

    def of_input(self, x: Tensor) -> Tensor:
        """The rows to multiply the stored matrix by."""
        if self.heads:
            keys, repeats = self.heads
            rows = x.shape[0] * repeats * keys
            order = np.arange(rows).reshape(-1, repeats, keys).swapaxes(1, 2).ravel()
            x = ops.get_rows(x.reshape(rows, -1), row_constant(order, rows, rows)).reshape(*x.shape)
        return self._transformed(x * self.signs if self.signs else x)

    def undone(self, rows: Tensor) -> Tensor:
        """The embeddings that rows of the stored table stand for."""
        rows = self._transformed(rows)
        return rows * self.signs if self.signs else rows

    def _transformed(self, x: Tensor) -> Tensor:
        dense = min(self.block, _MAX_DENSE_BLOCK)
        y = ops.matmul(x.reshape(-1, dense), _sylvester(dense, self.block))
        for stage in range((self.block // dense).bit_length() - 1):
            signs, partners = _butterfly(y.shape[0], 1 << stage, signature(y.shape[:1]))
            y = y * signs + ops.get_rows(y, partners)
        return y.reshape(*x.shape)


def read_rotations(metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, HadamardRotation]:
    """The rotation of each of a file's rotated tensors, by name. Weights that can share a transform have the same."""
    version = metadata.integer(f"{KEY}.version")
    if version not in (1, 2):
        raise UnsupportedError(f"{KEY}.version is {version}, but only 1 and 2 are supported")
    for name, only in (("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")):
        if (value := metadata.string(f"{KEY}.{name}")) != only:
            raise UnsupportedError(f"{KEY}.{name} is {value!r:.60}, but only {only!r} is supported")
    if (block := metadata.count(f"{KEY}.block_size")).bit_count() != 1:
        raise ModelFileError(f"{KEY}.block_size is {block}, which is no power of two")
    signs, regroups = _signs(metadata), metadata.flag(f"{KEY}.gdn_v_grouped", False)

    @cache
    def rotation(width: int, is_regrouped: bool) -> HadamardRotation:
        return HadamardRotation(
            block, signs[width] if signs else None, _heads(metadata, width) if is_regrouped else None
        )

    rotations = {}
    for name in _rotated_names(metadata, version, has_output=OUTPUT in tensors):
        if name not in tensors:
            raise ModelFileError(f"{KEY} rotates the tensor {name:.80}, which is missing")
        if (width := tensors[name].shape[-1]) % block:
            raise ModelFileError(f"{KEY}.block_size is {block}, which does not divide the {width} columns of {name}")
        if signs and width not in signs:
            raise ModelFileError(f"{KEY}.sign_widths lacks {width}, the number of columns of {name}")
        rotations[name] = rotation(width, regroups and ".ssm_out." in name)
    return rotations


def _rotated_names(metadata: Metadata, version: int, has_output: bool) -> list[str]:
    matrices, key = metadata.strings(f"{KEY}.weight_names"), f"{KEY}.inverse_weight_names"
    tables = metadata.strings(key) if key in metadata else []
    if not matrices or len({*matrices, *tables}) < len(matrices) + len(tables):
        raise ModelFileError(f"{KEY}.weight_names must not be empty, and no tensor may be named twice")
    if others := [name for name in matrices if not _ROTATABLE.fullmatch(name)]:
        raise UnsupportedError(f"{KEY}.weight_names has {others[0]:.80}, which cannot be rotated")
    if tables not in ([], [EMBEDDINGS]):
        raise UnsupportedError(f"{key} may name only {EMBEDDINGS}")
    is_tied = bool(tables) and not has_output
    if not metadata.flag(f"{KEY}.tied_output", False) == is_tied == (version == 2):
        raise ModelFileError(
            f"{KEY}.tied_output must be true, and {KEY}.version 2, exactly if {EMBEDDINGS} is rotated "
            f"and there is no {OUTPUT}"
        )
    return matrices + tables


def _signs(metadata: Metadata) -> dict[int, Tensor]:
    """The diagonal for each number of columns. Empty if all signs are 1."""
    mode = metadata.string(f"{KEY}.sign_mode")
    if mode == "identity":
        return {}
    if mode != "explicit":
        raise UnsupportedError(f"{KEY}.sign_mode is {mode!r:.60}, but only 'identity' and 'explicit' are supported")
    listed, values = metadata.numbers(f"{KEY}.sign_widths"), metadata.numbers(f"{KEY}.sign_values")
    widths = listed.tolist() if listed.dtype.kind in "iu" else []
    if not widths or min(widths) < 1 or len(set(widths)) < len(widths) or sum(widths) != len(values):
        raise ModelFileError(f"{KEY}.sign_widths must list different widths that add up to the number of sign_values")
    if (np.abs(values) != 1).any():
        raise ModelFileError(f"{KEY}.sign_values must each be 1 or -1")
    parts = np.split(values.astype(np.float32), np.cumsum(widths)[:-1])
    return {len(part): constant(part) for part in parts}


def _heads(metadata: Metadata, width: int) -> tuple[int, int]:
    arch = metadata.string("general.architecture")
    keys, values = (metadata.count(f"{arch}.ssm.{name}") for name in ("group_count", "time_step_rank"))
    if values % keys or width % values:
        raise ModelFileError(f"{KEY}.gdn_v_grouped cannot group {width} columns by {values} heads for {keys} key heads")
    return keys, values // keys
