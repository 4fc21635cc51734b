"""Saving and restoring a context's sequences. State that is refused leaves the context as it was.

A `seq_id` of -1 means every sequence. Logits are not saved: decode the last token again to get them.
"""

import io
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pyllama.api import constants as c
from pyllama.api.context import core_context, llama_context
from pyllama.api.params import checked_path, require_type
from pyllama.core.running.context import Context
from pyllama.core.state.container import STATE_FILE, Source, Unpacked, owner_of
from pyllama.core.state.sequences import restore, save
from pyllama.errors import ArgumentError, StateError
from pyllama.files import FileKind, StrPath, output_path, writing

log = logging.getLogger(__name__)

_ALL = -1


@contextmanager
def _held(ctx: llama_context, seq_id: int) -> Iterator[tuple[Context, int | None]]:
    context = core_context(ctx)
    require_type(seq_id, Integral, "sequence id")
    with context.lock.held():
        if seq_id != _ALL:
            context.cache.pages.length(seq_id)  # refuses a wrong id
        yield context, None if seq_id == _ALL else int(seq_id)


def _partial_only(flags: int) -> bool:
    require_type(flags, Integral, "set of LLAMA_STATE_SEQ_FLAGS")
    if int(flags) & ~(c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY | c.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE):
        raise ArgumentError(f"{flags} is no set of LLAMA_STATE_SEQ_FLAGS")
    if flags & c.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE:
        log.info("LLAMA_STATE_SEQ_FLAGS_ON_DEVICE has no effect")
    return bool(flags & c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)


def _checked_tokens(tokens: Sequence[int], n_vocab: int) -> list[int]:
    require_type(tokens, Iterable, "sequence of tokens")
    listed = list(tokens)
    for at, token in enumerate(listed):
        if not isinstance(token, Integral) or not 0 <= token < n_vocab:
            raise ArgumentError(f"token {at} is {token!r:.40}, but ids run from 0 to {n_vocab - 1}")
    return listed


def llama_state_get_size(ctx: llama_context) -> int:
    """The exact length of what llama_state_get_data would give."""
    return llama_state_seq_get_size(ctx, _ALL)


def llama_state_get_data(ctx: llama_context) -> bytes:
    """Every sequence. Cells that sequences share are saved once."""
    return llama_state_seq_get_data(ctx, _ALL)


def llama_state_set_data(ctx: llama_context, src: bytes | bytearray | memoryview) -> int:
    """Replace every sequence, and return the number of bytes read."""
    return llama_state_seq_set_data(ctx, src, _ALL)


def llama_state_save_file(ctx: llama_context, path_session: StrPath | bytes, tokens: Sequence[int]) -> bool:
    """Save every sequence, with `tokens` for the loader to return. True, or it raises."""
    llama_state_seq_save_file(ctx, path_session, _ALL, tokens)
    return True


def llama_state_load_file(ctx: llama_context, path_session: StrPath | bytes) -> list[int]:
    """Replace every sequence, and return the tokens that were saved."""
    return llama_state_seq_load_file(ctx, path_session, _ALL)


def llama_state_seq_get_size(ctx: llama_context, seq_id: int) -> int:
    """The exact length of what llama_state_seq_get_data would give."""
    return llama_state_seq_get_size_ext(ctx, seq_id, 0)


def llama_state_seq_get_data(ctx: llama_context, seq_id: int) -> bytes:
    """One sequence, which can be restored under any id."""
    return llama_state_seq_get_data_ext(ctx, seq_id, 0)


def llama_state_seq_set_data(ctx: llama_context, src: bytes | bytearray | memoryview, dest_seq_id: int) -> int:
    """Replace one sequence, and return the number of bytes read."""
    with _held(ctx, dest_seq_id) as (context, sequence):
        try:
            data = np.frombuffer(memoryview(src).cast("B"), np.uint8)
        except (TypeError, ValueError):
            raise ArgumentError(f"expected the bytes of a saved state, but got {src!r:.80}") from None
        state = Unpacked(Source.of_memory(data))
        restore(context, state, sequence)
        return state.nbytes


def llama_state_seq_save_file(ctx: llama_context, filepath: StrPath | bytes, seq_id: int, tokens: Sequence[int]) -> int:
    """Save one sequence, with `tokens` for the loader to return. The result is the file's size."""
    return save_file(ctx, output_path(checked_path(filepath)), seq_id, tokens)


def llama_state_seq_load_file(ctx: llama_context, filepath: StrPath | bytes, dest_seq_id: int) -> list[int]:
    """Replace one sequence, and return the tokens that were saved."""
    path = Path(checked_path(filepath))
    with _held(ctx, dest_seq_id) as (context, sequence), open_state(path) as state:
        return restore(context, state, sequence)


def _may_use(file: BinaryIO, owner: str) -> bool:
    """State without an owner is anyone's, and a caller without one may use any."""
    return not owner or owner_of(file) in ("", owner)


def state_kind(owner: str) -> FileKind:
    """The files that a save for `owner` may replace."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return STATE_FILE.matches(path) and _may_use(file, owner)

    return STATE_FILE._replace(name="state that this API key saved", matches=matches) if owner else STATE_FILE


def save_file(ctx: llama_context, target: Path, seq_id: int, tokens: Sequence[int], owner: str = "") -> int:
    """As llama_state_seq_save_file. No other owner can then restore or replace the file."""
    with _held(ctx, seq_id) as (context, sequence):
        state = save(context, sequence, _checked_tokens(tokens, context.model.hparams.n_vocab), owner=owner)
        with writing(target, state_kind(owner)) as file:
            state.write(file)
        return state.nbytes


@contextmanager
def open_state(path: Path, owner: str = "") -> Iterator[Unpacked]:
    """The state in a file, checked whole."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for a writer
            raise StateError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            if not _may_use(file, owner):
                raise StateError(f"{path} was saved with another API key")
            source = Source.of_file(file, str(path))
            state = Unpacked(source)
            if state.nbytes != source.nbytes:
                raise StateError(f"{path} is damaged: it should have {state.nbytes} bytes, but has {source.nbytes}")
            yield state
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror or error}") from error


def load_prompt(ctx: llama_context, path: Path, seq_id: int, owner: str = "") -> list[int]:
    """As llama_state_seq_load_file, for a file whose tokens are those of its cells, in sequence 0 if it has all.

    State without a digest is spot-checked. If it fails, no tokens are returned, and the caller drops the cells.
    """
    with _held(ctx, seq_id) as (context, sequence), open_state(path, owner) as state:
        tokens = restore(context, state, sequence)
        if "digest" not in state:
            from pyllama.core.state.spot_check import cells_match

            if not cells_match(context, sequence or 0, tokens):
                log.warning("%s is not used: this model computes other values for its tokens", path)
                return []
        return tokens


def llama_state_seq_get_size_ext(ctx: llama_context, seq_id: int, flags: int) -> int:
    """The exact length of what llama_state_seq_get_data_ext would give."""
    with _held(ctx, seq_id) as (context, sequence):
        return save(context, sequence, partial_only=_partial_only(flags)).nbytes


def llama_state_seq_get_data_ext(ctx: llama_context, seq_id: int, flags: int) -> bytes:
    """With PARTIAL_ONLY, just the recurrent states and the windows, if the model has any."""
    stream = io.BytesIO()  # gives up its bytes without a copy
    with _held(ctx, seq_id) as (context, sequence):
        save(context, sequence, partial_only=_partial_only(flags)).write(stream)
    return stream.getvalue()


def llama_state_seq_set_data_ext(
    ctx: llama_context, src: bytes | bytearray | memoryview, dest_seq_id: int, flags: int
) -> int:
    """Partial state takes a sequence back to where it was saved, and needs the cells that it had then."""
    _partial_only(flags)  # the state itself says whether it is
    return llama_state_seq_set_data(ctx, src, dest_seq_id)
