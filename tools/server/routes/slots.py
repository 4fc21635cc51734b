"""What the slots are doing, and saving, restoring and erasing what they hold."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyllama.common.generation.prompt import as_tokens, has_media
from pyllama.common.generation.slots import Slot
from pyllama.errors import ContextFullError, OutputError, StateError
from pyllama.files import check_output
from pyllama.runtime.state import save_state_file, state_kind

from ..body import Fields
from ..call import Call, Outcome, Route, run_in_thread
from ..errors import HttpError, Json, invalid
from ..options import LoraScale
from ..service import Service
from ..slot_files import Restoring, file_in
from .params import job_params, speculation_types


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


async def list_slots(call: Call) -> Outcome:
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
        restoring = await run_in_thread(lambda: Restoring(service, slot, path, choices))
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


async def act_on_slot(call: Call) -> Outcome:
    service = call.service
    if service.settings.slot_folder is None:
        raise HttpError(501, "this server does not support actions on slots; start it with --slot-save-path")
    slots = {str(slot.sequence): slot for slot in service.engine.slots.all}
    if not (slot := slots.get(call.request.path_params["id_slot"])):
        raise invalid("id_slot", f"the slots are 0 to {len(slots) - 1}")
    if not (action := _ACTIONS.get(call.request.query_params.get("action", ""))):
        raise invalid("action", "should be save, restore or erase")
    service.require_generation()
    if service.engine.encoder_decoder and action is not _erase:  # no request could go on from such a file
        raise service.engine.encoder_decoder.refusal("saving or restoring a slot")
    return {"id_slot": slot.sequence} | await action(call, slot, service.settings.slot_folder)


ROUTES = [Route("GET", "/slots", list_slots), Route("POST", "/slots/{id_slot}", act_on_slot)]
