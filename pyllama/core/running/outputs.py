"""What the last batch left for the caller: logits, and embeddings of tokens and of sequences."""

from collections import defaultdict
from collections.abc import Sequence, Sized
from functools import cached_property
from itertools import accumulate

import numpy as np

from pyllama.core.batch import Batch
from pyllama.core.pooling import Pooling
from pyllama.core.running.heads import OutputHeads
from pyllama.core.sampling.candidates import Logits, whole_row
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Floats

_BLOCK_BYTES = 16 << 20  # of deferred logits: 16 rows of a 256k vocabulary
_MAX_BLOCK_ROWS = 64


def _read_only(array: Floats) -> Floats:
    array.flags.writeable = False
    return array


class Embeddings:
    """A batch's embeddings, from each token's final hidden state. Pooling counts all tokens, outputs or not."""

    def __init__(self, batch: Batch, states: Floats, pooling: Pooling, heads: OutputHeads) -> None:
        self.states = states[batch.outputs]
        self.heads = heads  # with the adapters that the batch had
        rows = defaultdict(list)
        for row, members in enumerate(batch.sequences if pooling != Pooling.NONE else ()):
            for member in members:
                rows[member].append(row)
        self.of_sequences = {member: _read_only(heads.embeddings(states[own], pooling)) for member, own in rows.items()}

    @cached_property
    def of_outputs(self) -> Floats:
        return _read_only(self.heads.embeddings(self.states, Pooling.NONE))


class DeferredLogits(Sequence[Floats]):
    """The logits of some final hidden states. Only the block of rows that was last read is held."""

    def __init__(self, states: Floats, heads: OutputHeads, n_vocab: int) -> None:
        self._states, self._head = states, heads.logits
        self._size = min(max(_BLOCK_BYTES // (4 * n_vocab), 1), _MAX_BLOCK_ROWS)
        self._start, self._block = -1, states[:0]

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, index: int) -> Floats:  # type: ignore[override]
        row = range(len(self))[index]
        if (start := row - row % self._size) != self._start:
            self._start, self._block = start, self._head(self._states[start : start + self._size])
        logits: Floats = self._block[row - start]
        return logits


class Outputs:
    """The last batch's logits and embeddings, by token index. A negative one counts only outputs, from the last."""

    def __init__(self, n_vocab: int) -> None:
        self._n_vocab = n_vocab
        self.is_output: list[bool] = []  # for each token
        self._rows_before: list[int] = []  # likewise, once it is needed
        self.rows: Sequence[Logits] = []  # of logits; beside embeddings, they are computed only when they are read
        self.embeddings: Embeddings | None = None
        self.states: Floats = np.empty((0, 0), np.float32)  # every token's final one, if the last batch gave them

    def set(self, is_output: list[bool], rows: Sequence[Logits], embeddings: Embeddings | None = None) -> None:
        self.is_output, self.rows, self.embeddings, self._rows_before = is_output, rows, embeddings, []

    def clear(self) -> None:
        self.set([], [])

    def logits(self, index: int) -> Floats:
        return whole_row(self.row(index))

    def row(self, index: int) -> Logits:
        """As `logits`, but a row that is on a device stays there."""
        if -len(self.rows) <= index < 0:
            return self.rows[index]
        rows = self.rows or self._from_embeddings()
        return rows[self._row(index, rows, "logits")]

    def all_logits(self) -> Floats:
        """The logits of every output, as (outputs, vocabulary)."""
        rows = list(map(whole_row, self.rows or self._from_embeddings()))
        return _read_only(np.array(rows, np.float32).reshape(-1, self._n_vocab))

    def embedding(self, index: int) -> Floats:
        if self.embeddings is None:
            raise ArgumentError("there are no embeddings: set `embeddings` in the context, and then decode a batch")
        found: Floats = self.embeddings.of_outputs[self._row(index, self.embeddings.of_outputs, "embeddings")]
        return found

    def _from_embeddings(self) -> Sequence[Logits]:
        if self.embeddings and len(self.embeddings.states):
            self.rows = list(self.embeddings.heads.logits(self.embeddings.states))
        return self.rows

    def _row(self, index: int, rows: Sized, kind: str) -> int:
        if -len(rows) <= index < 0:
            return index
        if 0 <= index < len(self.is_output) and self.is_output[index]:
            self._rows_before = self._rows_before or list(accumulate(self.is_output, initial=0))
            return self._rows_before[index]
        if not self.is_output:
            raise ArgumentError(
                f"there are no {kind} for index {index}: the last decode did not finish, or none has run"
            )
        raise ArgumentError(
            f"there are no {kind} for index {index}: the last batch had {len(self.is_output)} tokens, "
            f"and asked for the {kind} of {len(rows)}"
        )
