"""What one rank computes on."""

from collections.abc import Callable
from dataclasses import dataclass

from pyllama.backends import devices
from pyllama.backends.cpu import host
from pyllama.files import StrPath
from pyllama.ggml.backend import Device, Memory


@dataclass(frozen=True)
class Wishes:
    device: str | None  # a name, "none" for the CPU, or None for a GPU if there is one
    threads: int  # 0 leaves it to each context
    find_model: Callable[[], StrPath] | None  # this rank's copy, if it is not at rank 0's path


class Seat:
    """Ranks on one machine take its GPUs in turn, and each counts on a like share of what it has with others."""

    def __init__(self, wishes: Wishes, local_rank: int, n_local: int) -> None:
        self.wishes, self._n_sharing = wishes, n_local
        self.device: Device | None = None
        if wishes.device is not None:
            if wishes.device.lower() != "none":
                self.device, self._n_sharing = devices.named_device(wishes.device), 1
        elif gpus := devices.default_devices():
            self.device = gpus[at := local_rank % len(gpus)]
            self._n_sharing = len(range(at, n_local, len(gpus)))

    @property
    def description(self) -> str:
        return self.device.description if self.device else host.cpu_name()

    def memory(self) -> Memory:
        free, total = self.device.memory() if self.device else host.memory()
        return Memory(free // self._n_sharing, total // self._n_sharing)
