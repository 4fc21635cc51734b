"""Keeps a pass's logits on the device that computed them, so that only each row's top candidates come back."""

import weakref
from functools import partial
from typing import Self

import numpy as np

from pyllama.core.sampling.candidates import DeviceLogits
from pyllama.errors import OutOfMemoryError
from pyllama.ggml import Backend, GgmlType, Graph, Tensor, placeholder
from pyllama.ggml.ops.candidate_ops import top_candidates
from pyllama.ggml.types import Floats

N_CANDIDATES = 128  # enough for top-k 40 after penalties on the last 64 tokens
_MIN_VOCAB = 1024  # a shorter row is hardly more than its candidates
_ROWS_PER_SEQUENCE = 16  # a token and its draft; more are a prompt's, which is scored and not sampled
_MAX_STORE_BYTES = 64 << 20
_MAX_WHOLE_PASSES = 2  # in a row, before the candidates are given up
_PAUSE = 64  # the passes until they are tried again


def store_rows(n_vocab: int, n_seq_max: int, n_ubatch: int) -> int:
    """The most rows of logits that a context keeps on a device."""
    most = min(_ROWS_PER_SEQUENCE * n_seq_max, n_ubatch, _MAX_STORE_BYTES // (4 * n_vocab))
    return most if n_vocab >= _MIN_VOCAB else 0


class _Pass:
    """The whole rows of one pass. Any thread may read them, without the context's lock."""

    def __init__(self, store: "LogitsStore", n_rows: int) -> None:
        self._store, self._n_rows = store, n_rows
        self._rows: dict[int, Floats] = {}

    def row(self, at: int) -> Floats:
        if at not in self._rows:
            self._download(at, at + 1)
        return self._rows[at]

    def download_rest(self) -> None:
        if len(self._rows) < self._n_rows:
            self._download(0, self._n_rows)

    def _download(self, start: int, stop: int) -> None:
        tensor = self._store.tensor
        row_bytes = 4 * tensor.shape[1]
        rows = tensor.storage.read(start * row_bytes, stop * row_bytes).view(np.float32).reshape(stop - start, -1)
        rows.flags.writeable = False
        for at, row in enumerate(rows, start):
            self._rows.setdefault(at, row)  # if a later pass has overwritten the row, it was saved first
        self._store.n_downloaded += stop - start


class LogitsStore:
    """A device buffer for a pass's logits. Rows that are still held are saved before the next pass overwrites them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.capacity = tensor.shape[0]
        self._last: weakref.ref[_Pass] | None = None
        self._n_given = self.n_downloaded = 0  # rows of the last pass
        self._whole_passes = self._paused = 0

    @classmethod
    def on(cls, backend: Backend, n_rows: int, n_vocab: int) -> Self | None:
        """None if the backend cannot choose candidates, or has no room: whole rows serve as well."""
        try:
            tensor = backend.zeros((n_rows, n_vocab), GgmlType.F32)
        except OutOfMemoryError:
            return None
        probe = top_candidates(placeholder(tensor.shape), tensor, n_rows, N_CANDIDATES)
        return cls(tensor) if backend.supports(probe) else None

    def with_candidates(self, graph: Graph, n_rows: int) -> Graph:
        """A graph of logits, with a second output for a pass that has claimed the store."""
        [logits] = graph.outputs
        return Graph([logits, top_candidates(logits, self.tensor, n_rows, N_CANDIDATES)], graph.effects)

    def claim(self, n_rows: int, n_sequences: int) -> bool:
        """Whether a pass with that many outputs should leave them here. If so, it may now overwrite `tensor`."""
        if self._n_given:
            self._whole_passes = self._whole_passes + 1 if 2 * self.n_downloaded > self._n_given else 0
            self._n_given, self._paused = 0, _PAUSE if self._whole_passes >= _MAX_WHOLE_PASSES else 0
        if self._paused:
            self._paused -= 1
            return False
        if n_rows > min(self.capacity, _ROWS_PER_SEQUENCE * n_sequences):
            return False
        if held := self._last and self._last():
            held.download_rest()
        return True

    def rows(self, top: Floats) -> list[DeviceLogits]:
        """From the graph's second output."""
        whole, ids = _Pass(self, len(top)), top[:, 1].astype(np.int32)
        self._last, self._n_given, self.n_downloaded = weakref.ref(whole), len(top), 0
        return [DeviceLogits(ids[at], top[at, 0], partial(whole.row, at)) for at in range(len(top))]
