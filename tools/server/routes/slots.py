"""What the slots are doing, and saving, restoring and erasing what they hold."""

import os
import re
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pyllama.common.generation.prefix_cache import Slot
from pyllama.common.generation.prompt import as_tokens, has_media
from pyllama.core.adapters import Adapters
from pyllama.core.state.container import count
from pyllama.errors import ContextFullError, OutputError, StateError
from pyllama.files import check_output
from pyllama.runtime.state import load_prompt_file, open_state, save_state_file, state_kind

from ..body import Fields
from ..call import Call, RouteResult, run_in_thread
from ..errors import HttpError, Json, invalid
from ..options import LoraScale
from ..service import Service
from .reports import job_params, speculation_types

MAX_NAME_BYTES = 200  # leaves room for the ending that a file has while it is written

# Windows turns the last four into slashes, and drops a final dot or space.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|\u2044\u2215\u2216\u29f5]|\.\.|^ |[ .]\Z')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\.|\Z)", re.IGNORECASE)


def file_in(folder: Path, name: str) -> Path:
    """The path of a slot file. Names have one rule on every system, so that one that works here works on all."""
    if not 1 <= len(name.encode()) <= MAX_NAME_BYTES:
        raise invalid("filename", f"must have 1 to {MAX_NAME_BYTES} bytes")
    plain = unicodedata.normalize("NFKC", name)  # wide forms of the same signs count too
    if _UNSAFE.search(plain) or _DEVICE.match(plain):
        raise invalid("filename", f"{name!r} is not a plain file name on every system")
    if os.path.islink(folder / name):
        raise invalid("filename", f"{name} is a symbolic link")
    return folder / name


class SlotRestore:
    """The restore of a slot file. Any thread checks it; the engine's calls `run` once the slot is free and `is_ready`.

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
        """Whether the file can be loaded now, as running jobs keep their adapters and their cells."""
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


class FileFields(Fields):
    filename: str


class RestoreFields(FileFields):
    lora: list[LoraScale] | None = None


def _described(service: Service, slot: Slot) -> Json:
    """The engine's thread goes on meanwhile, so the slot's job is read once."""
    running = slot.job
    found = {"id": slot.sequence, "n_ctx": service.context.max_seq_len, "speculative": bool(speculation_types(service))}
    found |= {"is_processing": running is not None}
    job = running or service.worker.last_jobs.get(slot.sequence)
    if not job or job.params.owner != service.client:
        return found
    reply, most, made = job.reply, job.params.max_tokens, len(job.reply.tokens)
    progress = {
        "has_next_token": reply.finish_reason is None,
        "has_new_line": "\n" in reply.text,
        "n_remain": most - made if most >= 0 else -1,
        "n_decoded": made,
    }
    return found | {"id_task": service.tasks[job].id, "params": job_params(service, job), "next_token": [progress]}


async def list_slots(call: Call) -> RouteResult:
    service = call.service
    if not service.settings.has_slots:
        raise HttpError(501, "this server does not list its slots; start it without --no-slots")
    slots = [_described(service, slot) for slot in service.engine.slots.all]
    if call.request.query_params.get("fail_on_no_slot") and all(slot["is_processing"] for slot in slots):
        raise HttpError(503, "no slot available")
    return slots


@contextmanager
def _without_folder(path: Path, status: int = 400) -> Iterator[None]:
    """Clients know a file by its name alone."""
    try:
        yield
    except (ContextFullError, OutputError, StateError) as error:
        raise HttpError(status, "filename: " + str(error).replace(str(path), path.name), "filename") from None


async def _save(call: Call, slot: Slot, folder: Path) -> Json:
    service, path = call.service, file_in(folder, FileFields.parse(call.data).filename)
    inputs = {service.settings.model_path: "the model"} | {Path(name): "an adapter" for name, _ in service.loras}
    with _without_folder(path):
        await run_in_thread(lambda: check_output(path, inputs, state_kind(service.client)))

    def save() -> Json:
        if slot.tokens and slot.owner != service.client:
            raise HttpError(403, f"id_slot: slot {slot.sequence} holds another API key's prompt", "id_slot")
        if has_media(slot.tokens):
            raise invalid("id_slot", f"slot {slot.sequence} holds an image, and saving one is not supported")
        started = time.perf_counter()
        size = save_state_file(service.context, path, slot.sequence, as_tokens(slot.tokens), service.client)
        timings = {"save_ms": 1e3 * (time.perf_counter() - started)}
        return {"filename": path.name, "n_saved": len(slot.tokens), "n_written": size, "timings": timings}

    with _without_folder(path, 507):
        return await service.worker.do(save, slot)


async def _restore(call: Call, slot: Slot, folder: Path) -> Json:
    service, fields = call.service, RestoreFields.parse(call.data)
    path = file_in(folder, fields.filename)
    # The context keeps the adapters of the last request, which a slot that was just saved was computed under.
    choices = [service.adapters_for(fields.lora), *([service.context.adapters] if fields.lora is None else [])]

    def restore() -> Json:
        started = time.perf_counter()
        restoring.run()
        timings = {"restore_ms": 1e3 * (time.perf_counter() - started)}
        return {"filename": path.name, "n_restored": len(slot.tokens), "n_read": restoring.nbytes, "timings": timings}

    with _without_folder(path):
        restoring = await run_in_thread(lambda: SlotRestore(service, slot, path, choices))
        return await service.worker.do(restore, slot, restoring.is_ready)


async def _erase(call: Call, slot: Slot, _: Path) -> Json:
    def erase() -> Json:
        if slot.owner != call.service.client:
            return {"n_erased": 0}
        count = len(slot.tokens)
        call.service.engine.slots.truncate(slot, 0)
        return {"n_erased": count}

    return await call.service.worker.do(erase, slot)


_ACTIONS = {"save": _save, "restore": _restore, "erase": _erase}


async def act_on_slot(call: Call) -> RouteResult:
    service = call.service
    if service.settings.slot_folder is None:
        raise HttpError(501, "this server does not support actions on slots; start it with --slot-save-path")
    slots = {str(slot.sequence): slot for slot in service.engine.slots.all}
    if not (slot := slots.get(call.request.path_params["id_slot"])):
        raise invalid("id_slot", f"the slots are 0 to {len(slots) - 1}")
    if not (action := _ACTIONS.get(call.request.query_params.get("action", ""))):
        raise invalid("action", "should be save, restore or erase")
    service.require_generation()
    if service.engine.other_decoding and action is not _erase:  # no request could go on from such a file
        raise service.engine.other_decoding.refusal("saving or restoring a slot")
    return {"id_slot": slot.sequence} | await action(call, slot, service.settings.slot_folder)
