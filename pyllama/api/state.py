"""Saving and restoring a context's sequences. State that is refused leaves the context as it was.

A `seq_id` of -1 means every sequence. Logits are not saved: decode the last token again to get them.
"""

import logging
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from pyllama.api.context import core_context, llama_context
from pyllama.errors import ArgumentError
from pyllama.files import StrPath, output_path
from pyllama.runtime import constants as c
from pyllama.runtime.params import checked_path, require_type
from pyllama.runtime.state import (
    ALL_SEQUENCES,
    get_state,
    load_prompt_file,
    load_state_file,
    save_state_file,
    set_state,
    state_size,
)

log = logging.getLogger(__name__)


def _partial_only(flags: int) -> bool:
    require_type(flags, Integral, "set of LLAMA_STATE_SEQ_FLAGS")
    if int(flags) & ~(c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY | c.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE):
        raise ArgumentError(f"{flags} is no set of LLAMA_STATE_SEQ_FLAGS")
    if flags & c.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE:
        log.info("LLAMA_STATE_SEQ_FLAGS_ON_DEVICE has no effect")
    return bool(flags & c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)


def llama_state_get_size(ctx: llama_context) -> int:
    """The exact length of what llama_state_get_data would give."""
    return llama_state_seq_get_size(ctx, ALL_SEQUENCES)


def llama_state_get_data(ctx: llama_context) -> bytes:
    """Every sequence. Cells that sequences share are saved once."""
    return llama_state_seq_get_data(ctx, ALL_SEQUENCES)


def llama_state_set_data(ctx: llama_context, src: bytes | bytearray | memoryview) -> int:
    """Replace every sequence, and return the number of bytes read."""
    return llama_state_seq_set_data(ctx, src, ALL_SEQUENCES)


def llama_state_save_file(ctx: llama_context, path_session: StrPath | bytes, tokens: Sequence[int]) -> bool:
    """Save every sequence, with `tokens` for the loader to return. True, or it raises."""
    llama_state_seq_save_file(ctx, path_session, ALL_SEQUENCES, tokens)
    return True


def llama_state_load_file(ctx: llama_context, path_session: StrPath | bytes) -> list[int]:
    """Replace every sequence, and return the tokens that were saved."""
    return llama_state_seq_load_file(ctx, path_session, ALL_SEQUENCES)


def llama_state_seq_get_size(ctx: llama_context, seq_id: int) -> int:
    """The exact length of what llama_state_seq_get_data would give."""
    return llama_state_seq_get_size_ext(ctx, seq_id, 0)


def llama_state_seq_get_data(ctx: llama_context, seq_id: int) -> bytes:
    """One sequence, which can be restored under any id."""
    return llama_state_seq_get_data_ext(ctx, seq_id, 0)


def llama_state_seq_set_data(ctx: llama_context, src: bytes | bytearray | memoryview, dest_seq_id: int) -> int:
    """Replace one sequence, and return the number of bytes read."""
    return set_state(core_context(ctx), src, dest_seq_id)


def llama_state_seq_save_file(ctx: llama_context, filepath: StrPath | bytes, seq_id: int, tokens: Sequence[int]) -> int:
    """Save one sequence, with `tokens` for the loader to return. The result is the file's size."""
    return save_state_file(core_context(ctx), output_path(checked_path(filepath)), seq_id, tokens)


def llama_state_seq_load_file(ctx: llama_context, filepath: StrPath | bytes, dest_seq_id: int) -> list[int]:
    """Replace one sequence, and return the tokens that were saved."""
    return load_state_file(core_context(ctx), Path(checked_path(filepath)), dest_seq_id)


def load_prompt(ctx: llama_context, path: Path, seq_id: int) -> list[int]:
    """`load_prompt_file`, for a handle."""
    return load_prompt_file(core_context(ctx), path, seq_id)


def llama_state_seq_get_size_ext(ctx: llama_context, seq_id: int, flags: int) -> int:
    """The exact length of what llama_state_seq_get_data_ext would give."""
    return state_size(core_context(ctx), seq_id, partial_only=_partial_only(flags))


def llama_state_seq_get_data_ext(ctx: llama_context, seq_id: int, flags: int) -> bytes:
    """With PARTIAL_ONLY, just the recurrent states and the windows, if the model has any."""
    return get_state(core_context(ctx), seq_id, partial_only=_partial_only(flags))


def llama_state_seq_set_data_ext(
    ctx: llama_context, src: bytes | bytearray | memoryview, dest_seq_id: int, flags: int
) -> int:
    """Partial state takes a sequence back to where it was saved, and needs the cells that it had then."""
    _partial_only(flags)  # the state itself says whether it is
    return llama_state_seq_set_data(ctx, src, dest_seq_id)
