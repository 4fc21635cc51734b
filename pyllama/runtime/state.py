"""Saves and restores a context's sequences, as bytes or in files. State that is refused changes nothing."""

import io
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pyllama.core.running.context import Context
from pyllama.core.state.container import STATE_FILE, StateSource, UnpackedState, owner_of
from pyllama.core.state.sequences import restore, save
from pyllama.errors import ArgumentError, StateError
from pyllama.files import FileKind, writing
from pyllama.runtime.params import require_type

log = logging.getLogger(__name__)

ALL_SEQUENCES = -1


@contextmanager
def _held(context: Context, seq_id: int) -> Iterator[int | None]:
    require_type(seq_id, Integral, "sequence id")
    with context.lock.held():
        if seq_id != ALL_SEQUENCES:
            context.cache.pages.length(seq_id)  # refuses a wrong id
        yield None if seq_id == ALL_SEQUENCES else int(seq_id)


def state_size(context: Context, seq_id: int, *, partial_only: bool = False) -> int:
    with _held(context, seq_id) as sequence:
        return save(context, sequence, partial_only=partial_only).nbytes


def get_state(context: Context, seq_id: int, *, partial_only: bool = False) -> bytes:
    """Serialize a sequence. With `partial_only`, just its recurrent states and windows."""
    stream = io.BytesIO()  # gives up its bytes without a copy
    with _held(context, seq_id) as sequence:
        save(context, sequence, partial_only=partial_only).write(stream)
    return stream.getvalue()


def set_state(context: Context, src: bytes | bytearray | memoryview, seq_id: int) -> int:
    """Replace one sequence, and return the number of bytes read."""
    with _held(context, seq_id) as sequence:
        try:
            data = np.frombuffer(memoryview(src).cast("B"), np.uint8)
        except (TypeError, ValueError):
            raise ArgumentError(f"expected the bytes of a saved state, but got {src!r:.80}") from None
        state = UnpackedState(StateSource.of_memory(data))
        restore(context, state, sequence)
        return state.nbytes


def _checked_tokens(tokens: Sequence[int], n_vocab: int) -> list[int]:
    require_type(tokens, Iterable, "sequence of tokens")
    listed = list(tokens)
    for at, token in enumerate(listed):
        if not isinstance(token, Integral) or not 0 <= token < n_vocab:
            raise ArgumentError(f"token {at} is {token!r:.40}, but ids run from 0 to {n_vocab - 1}")
    return listed


def _may_use(file: BinaryIO, owner: str) -> bool:
    """State without an owner is anyone's, and a caller without one may use any."""
    return not owner or owner_of(file) in ("", owner)


def state_kind(owner: str) -> FileKind:
    """The files that a save for `owner` may replace."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return STATE_FILE.matches(path) and _may_use(file, owner)

    return STATE_FILE._replace(name="state that this API key saved", matches=matches) if owner else STATE_FILE


def save_state_file(context: Context, target: Path, seq_id: int, tokens: Sequence[int], owner: str = "") -> int:
    """Save a sequence with its tokens, and give the size. No other owner can restore or replace the file."""
    with _held(context, seq_id) as sequence:
        state = save(context, sequence, _checked_tokens(tokens, context.model.hparams.n_vocab), owner=owner)
        with writing(target, state_kind(owner)) as file:
            state.write(file)
        return state.nbytes


@contextmanager
def open_state(path: Path, owner: str = "") -> Iterator[UnpackedState]:
    """The state in a file, checked whole."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for a writer
            raise StateError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            if not _may_use(file, owner):
                raise StateError(f"{path} was saved with another API key")
            source = StateSource.of_file(file, str(path))
            state = UnpackedState(source)
            if state.nbytes != source.nbytes:
                raise StateError(f"{path} is damaged: it should have {state.nbytes} bytes, but has {source.nbytes}")
            yield state
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror or error}") from error


def load_state_file(context: Context, path: Path, seq_id: int) -> list[int]:
    """Replace a sequence, and return the tokens that were saved."""
    with _held(context, seq_id) as sequence, open_state(path) as state:
        return restore(context, state, sequence)


def load_prompt_file(context: Context, path: Path, seq_id: int, owner: str = "") -> list[int]:
    """As `load_state_file`, for a file whose tokens are those of its cells, in sequence 0 if it has all.

    State without a digest is spot-checked. If it fails, no tokens are returned, and the caller drops the cells.
    """
    with _held(context, seq_id) as sequence, open_state(path, owner) as state:
        tokens = restore(context, state, sequence)
        if "digest" not in state:
            from pyllama.core.state.spot_check import cells_match

            if not cells_match(context, sequence or 0, tokens):
                log.warning("%s is not used: this model computes other values for its tokens", path)
                return []
        return tokens
