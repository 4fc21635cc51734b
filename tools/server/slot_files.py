"""The files of saved slots: which names are safe, and how one is read back without losing anything."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pyllama.common.generation.slots import Slot
from pyllama.core.adapters import Adapters
from pyllama.core.state.container import count
from pyllama.errors import ContextFullError, StateError
from pyllama.runtime.state import load_prompt_file, open_state

from .errors import invalid
from .service import Service

MAX_NAME_BYTES = 200  # leaves room for the ending that a file has while it is written

# Windows turns the last four into slashes, and drops a final dot or space.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|\u2044\u2215\u2216\u29f5]|\.\.|^ |[ .]\Z')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\.|\Z)", re.IGNORECASE)


def file_in(folder: Path, name: str) -> Path:
    """One rule for every system, so that a name that works on one works on all."""
    if not 1 <= len(name.encode()) <= MAX_NAME_BYTES:
        raise invalid("filename", f"must have 1 to {MAX_NAME_BYTES} bytes")
    plain = unicodedata.normalize("NFKC", name)  # wide forms of the same signs count too
    if _UNSAFE.search(plain) or _DEVICE.match(plain):
        raise invalid("filename", f"{name!r} is not a plain file name on every system")
    if os.path.islink(folder / name):
        raise invalid("filename", f"{name} is a symbolic link")
    return folder / name


class Restoring:
    """Checks a file on any thread. `run` is for the engine's, once the slot is free and `is_ready`.

    The file must have been computed under one of `choices`.
    """

    def __init__(self, service: Service, slot: Slot, path: Path, choices: Sequence[Adapters]) -> None:
        self._service, self._slot, self._path = service, slot, path
        if not path.is_file():
            raise StateError(f"there is no file {path}")
        with open_state(path, service.client) as state, state.parsing():
            self._cells, saved_under = count(state.header["room"], state.nbytes), state.header["adapters"]
        self._adapters = next((one for one in choices if one.fingerprint.hex() == saved_under), choices[0])
        self._fits = self._cells <= service.context.options.n_ctx
        self.nbytes = state.nbytes

    def is_ready(self) -> bool:
        """Running jobs keep their adapters and their cells."""
        context, busy = self._service.context, self._service.engine.scheduler.running.values()
        if busy and self._adapters.fingerprint != context.adapter_fingerprint:
            return False
        return not self._fits or sum(len(slot.tokens) for slot in busy) + self._cells <= context.options.n_ctx

    def run(self) -> None:
        context, slots, slot = self._service.context, self._service.engine.slots, self._slot
        self._move_others_cache()
        before = context.adapters
        context.adapt(self._adapters)
        try:
            tokens = self._load_if_room()
        except BaseException:
            context.adapt(before)
            slots.adopt(slot, slot.tokens, slot.owner)  # it has been emptied if the disk failed midway
            raise
        if tokens is None or before.fingerprint != self._adapters.fingerprint:
            # The file is now known to be good, so other slots may give way to it.
            slots.follow_adapters()
            slots.truncate(slot, 0)
            slots.make_room(self._cells)
            tokens = self._load()
        slots.adopt(slot, tokens, self._service.client)

    def _move_others_cache(self) -> None:
        """Another key's cache goes to an empty slot. Without one it gives way, as it would to a completion."""
        slots, slot = self._service.engine.slots, self._slot
        spare = slots.oldest_free()
        if slot.tokens and slot.owner != self._service.client and spare and not spare.tokens:
            slots.share(slot, len(slot.tokens), spare)
            slots.adopt(spare, spare.tokens, slot.owner)
            slots.truncate(slot, 0)

    def _load(self) -> list[int]:
        return load_prompt_file(self._service.context, self._path, self._slot.sequence, self._service.client)

    def _load_if_room(self) -> list[int] | None:
        try:
            return self._load()
        except ContextFullError:  # the last thing that is checked
            if self._fits:
                return None
            raise
