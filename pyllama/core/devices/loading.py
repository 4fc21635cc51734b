"""Loads a model's weights onto several devices."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace

from pyllama.core.devices.fitting import Fitter, head_name, mebibytes
from pyllama.core.devices.placement import AS_MANY_AS_FIT, Offload, is_remote
from pyllama.core.model import Model
from pyllama.errors import OutOfMemoryError
from pyllama.ggml import Backend, Tensor
from pyllama.ggml.backend import Device, QueuedBackend

log = logging.getLogger(__name__)


def load_on_devices(
    found: Model, matrices: Collection[Tensor], host: Backend, asked: Offload, report: Callable[[float], None]
) -> Model:
    """Place a model and load its weights. `found` has the file's own tensors. `report` takes the share that is done."""
    fitter = Fitter(found, asked)
    placed, head = fitter.placement(), head_name(found)
    by_site: dict[Device | None, list[Tensor]] = {device: [] for device in (*placed.devices, None)}
    for name, tensor in found.tensors.items():
        by_site[placed.tensors.get(name)].append(tensor)
    if is_apart := head and placed.head is not placed.tensors.get(head):
        by_site[placed.head].append(found.tensors[head])
    for device in placed.devices:  # rather than find out after most of the copying
        if sum(tensor.nbytes for tensor in by_site[device]) > fitter.free[device]:
            raise OutOfMemoryError(fitter.shortage(placed, device, "the weights do not fit"))

    loaded: dict[tuple[Device | None, str], Tensor] = {}
    done, total = 0, sum(tensor.nbytes for own in by_site.values() for tensor in own)
    backends = {site: site.backend() if site else host for site in by_site}
    for site, own in sorted(by_site.items(), key=lambda item: not is_remote(item[0])):  # other ranks load meanwhile
        multiplied = {tensor for tensor in own if tensor in matrices and (tensor.name != head or site is placed.head)}
        try:
            for source, tensor in zip(own, backends[site].load(own, multiplied), strict=True):
                loaded[site, source.name] = tensor
                if site:
                    source.storage.release()
                done += source.nbytes
                report(done / total)
        except OutOfMemoryError as error:
            if site is None:
                raise
            cause = f"{mebibytes(sum(tensor.nbytes for tensor in own))} of weights could not be loaded ({error})"
            raise OutOfMemoryError(fitter.shortage(placed, site, cause)) from error
    for backend in backends.values():
        if isinstance(backend, QueuedBackend):
            backend.finish()
    log.info("%s", fitter.summary(placed))
    if asked.n_layers == AS_MANY_AS_FIT and (oversized := fitter.oversized_cache(fitter.with_layers(fitter.n_layers))):
        log.warning("%d of %d layers run on a GPU: %s", placed.n_offloaded, fitter.n_layers, oversized)
    # A card that cannot be opened has nothing free, and has said so itself.
    elif not placed.devices and asked.n_layers == AS_MANY_AS_FIT and any(fitter.free.values()):
        free = ", ".join(f"{device.name} has {mebibytes(nbytes)} free" for device, nbytes in fitter.free.items())
        log.warning("no layer fits on a GPU, so this runs on the CPU (%s)", free)
    tensors = {name: loaded[placed.tensors.get(name), name] for name in found.tensors}
    return replace(found, tensors=tensors, placement=placed, tied_head=loaded[placed.head, head] if is_apart else None)
