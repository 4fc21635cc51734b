"""The machine's GPUs, each under one of its drivers, with what wgpu cannot tell of them."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from pyllama.backends.webgpu import native, vulkan
from pyllama.backends.webgpu.native import Adapter

_BACKENDS = ("Metal", "Vulkan", "D3D12")
_KINDS = ("discrete", "integrated", "software")
_MIN_SUBGROUP, _APPLE_SUBGROUP = 4, 32  # WebGPU's least, and that of every Apple GPU
_SELECTING = ("XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME", "NODEVICE_SELECT")
_VISIBILITY = {0x10DE: ("CUDA_VISIBLE_DEVICES",), 0x1002: ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")}  # by maker


class Gpu(NamedTuple):
    adapter: Adapter
    physical: vulkan.PhysicalDevice | None = None  # where it is driven through Vulkan

    @property
    def uses_fxc(self) -> bool:
        """Windows' own shader compiler. It has no subgroups or f16, and adds over a minute to every start."""
        return self.adapter.backend == "D3D12"

    @property
    def lanes(self) -> int:
        """The least size of a subgroup. A driver may choose a larger one for any shader."""
        if native.SUBGROUPS not in self.adapter.features:
            return 1
        if self.adapter.backend == "Metal" and self.adapter.name.startswith("Apple M"):
            return _APPLE_SUBGROUP
        return max(self.physical.min_subgroup_size if self.physical else 0, _MIN_SUBGROUP)


@contextmanager
def _without_mesas_selection() -> Iterator[None]:
    """Mesa's layer that orders devices looks for a desktop, and prints errors where there is none."""
    is_noisy = sys.platform == "linux" and not any(name in os.environ for name in _SELECTING)
    if is_noisy:
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        if is_noisy:
            del os.environ["NODEVICE_SELECT"]


def _paired(adapters: Sequence[Adapter]) -> Iterator[Gpu]:
    unpaired = list(vulkan.physical_devices()) if any(one.backend == "Vulkan" for one in adapters) else []
    for adapter in adapters:
        physical = next((one for one in unpaired if (one.ids, "Vulkan") == (adapter.ids, adapter.backend)), None)
        if physical:
            unpaired.remove(physical)
        yield Gpu(adapter, physical)


def _n_visible(listed: str, n_gpus: int) -> int:
    """A list of visible devices ends at its first entry that names none."""
    indices, entries = list(map(str, range(n_gpus))), map(str.strip, listed.split(","))
    return len(set(takewhile(lambda entry: entry in indices or entry.startswith("GPU-"), entries)))


def preferred(found: Sequence[Gpu]) -> list[Gpu]:
    """Those that are used unasked.

    Layers follow free memory, so an integrated GPU would take most of them from a card. Vulkan ignores the variables
    that hide cards, and numbers them in its own way, so if any of a maker's are hidden, all must be named.
    """
    usable = [gpu for gpu in found if gpu.adapter.kind != "software" and not gpu.uses_fxc]
    best = [gpu for gpu in usable if gpu.adapter.kind == usable[0].adapter.kind]
    makers, n_gpus = (Counter(gpu.adapter.ids[0] for gpu in gpus) for gpus in (best, found))
    hidden = {
        maker
        for maker, count in makers.items()
        for name in _VISIBILITY.get(maker, ())
        if name in os.environ and _n_visible(os.environ[name], n_gpus[maker]) < count
    }
    return [gpu for gpu in best if gpu.adapter.ids[0] not in hidden]


def gpus() -> list[Gpu]:
    """The best first. All of one model take the same driver, so that none counts twice."""
    with _without_mesas_selection():
        found = sorted(_paired(native.adapters()), key=lambda gpu: _BACKENDS.index(gpu.adapter.backend))
    drivers: dict[tuple[int, int], tuple[str, str]] = {}
    for adapter, _ in found:
        drivers.setdefault(adapter.ids, (adapter.backend, adapter.driver))
    own = [gpu for gpu in found if drivers[gpu.adapter.ids] == (gpu.adapter.backend, gpu.adapter.driver)]
    return sorted(own, key=lambda gpu: (gpu.adapter.kind == "software", gpu.uses_fxc, _KINDS.index(gpu.adapter.kind)))
