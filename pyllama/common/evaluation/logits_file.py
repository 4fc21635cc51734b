"""llama.cpp's file of a base model's predictions, against which another model is measured.

It holds a magic word, the chunk size, the vocabulary size, the chunk count, every chunk's tokens, and a row for each
scored token. A row is a float32 step and floor, then a uint16 for each token id: ln p = floor + step * code.
"""

import os
import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pyllama.common.evaluation.chunks import SMALLEST_CHUNK, Chunks, second_half
from pyllama.common.evaluation.perplexity import Estimate, surprise_by_chunk
from pyllama.core.running.context import Context
from pyllama.errors import ArgumentError, ModelFileError
from pyllama.files import FileKind, writing
from pyllama.ggml.types import Floats, round_up

DEPTH = 16  # a row records this much of ln p, down from its top token
_MAGIC = b"_logits_"
_HEADER, _SCALE = struct.Struct("<8siii"), struct.Struct("<ff")
_LARGEST_CODE = 65535
LOGITS_FILE = FileKind.starting_with(_MAGIC, "a file of logits")


def _row_bytes(n_vocab: int) -> int:
    return _SCALE.size + 2 * round_up(n_vocab, 2)


def _encoded(log_probs: Floats) -> bytes:
    top = log_probs.max()
    floor = max(log_probs.min(), top - DEPTH)
    codes = log_probs - floor
    np.maximum(codes, 0, out=codes)
    codes *= _LARGEST_CODE / (top - floor) if top > floor else 0
    row: bytes = _SCALE.pack((top - floor) / _LARGEST_CODE, floor) + np.rint(codes, out=codes).astype("<u2").tobytes()
    return row.ljust(_row_bytes(log_probs.size), b"\0")


def save_logits(context: Context, chunks: Chunks, target: Path) -> Generator[Estimate, None, None]:
    """Write a logits file of separate chunks, yielding as `surprise_by_chunk`. Closing early leaves `target` alone."""
    with writing(target, LOGITS_FILE) as file:
        file.write(_HEADER.pack(_MAGIC, chunks.size, context.model.hparams.n_vocab, chunks.count))
        file.write(np.array(chunks.tokens[: chunks.count * chunks.size], "<i4").tobytes())
        yield from surprise_by_chunk(context, chunks, lambda log_probs: file.write(_encoded(log_probs)))


class SavedLogits:
    """A base model's logits file, or its first `limit` chunks. Rows are read one at a time."""

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path = path
        with self._explained(), path.open("rb") as file:
            size, self.n_vocab, stored = _checked_header(file.read(_HEADER.size))
            count, scored = min(stored, limit or stored), second_half(size)
            self._rows_start = _HEADER.size + 4 * size * stored
            needed = self._rows_start + count * scored * _row_bytes(self.n_vocab)
            if (actual := os.fstat(file.fileno()).st_size) < needed:
                raise ModelFileError(
                    f"the file is cut short or damaged: {count} chunks need {needed} bytes, but it has {actual}"
                )
            tokens = np.frombuffer(file.read(4 * size * count), "<i4")
            if (wrong := tokens[(tokens < 0) | (tokens >= self.n_vocab)]).size:
                raise ModelFileError(f"the file is damaged: it has token {wrong[0]} in a vocabulary of {self.n_vocab}")
        self.chunks = Chunks(tokens.tolist(), size, size, count, scored, starts_with_bos=True)

    def require_vocabulary(self, n_vocab: int) -> None:
        if n_vocab != self.n_vocab:
            raise ArgumentError(f"{self.path} is of a model with {self.n_vocab} tokens, but this one has {n_vocab}")

    def rows(self) -> Iterator[Floats]:
        """ln p of every token id, for each scored token in turn."""
        with self._explained(), self.path.open("rb") as file:
            file.seek(self._rows_start)
            for index in range(self.chunks.count * self.chunks.scored):
                if len(row := file.read(_row_bytes(self.n_vocab))) < _row_bytes(self.n_vocab):
                    raise ModelFileError("the file became shorter while it was being read")
                step, floor = _SCALE.unpack_from(row)
                if not (0 <= step * _LARGEST_CODE <= DEPTH + 1 and -4 * DEPTH <= floor <= 0):
                    raise ModelFileError(f"the file is damaged: row {index} holds no probabilities")
                log_probs = np.frombuffer(row, "<u2", self.n_vocab, _SCALE.size) * np.float32(step)
                log_probs += np.float32(floor)
                yield log_probs

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelFileError(f"cannot read {self.path}: {error.strerror or error}") from error
        except ModelFileError as error:
            raise ModelFileError(f"{self.path}: {error}") from None


def _checked_header(data: bytes) -> tuple[int, int, int]:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ModelFileError("this is not a file of logits, such as --save-all-logits writes")
    if len(data) < _HEADER.size:
        raise ModelFileError(f"the file is cut short: its header needs {_HEADER.size} bytes, but it has {len(data)}")
    _, size, n_vocab, count = _HEADER.unpack(data)
    if size < SMALLEST_CHUNK or n_vocab < 1 or count < 1:
        raise ModelFileError(f"the file is damaged: it claims {count} chunks of {size} in a vocabulary of {n_vocab}")
    return size, n_vocab, count
