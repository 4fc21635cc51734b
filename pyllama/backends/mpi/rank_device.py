"""What one rank computes on."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from pyllama.backends import devices
from pyllama.backends.cpu import host
from pyllama.files import StrPath
from pyllama.ggml.backend import Device, Memory


@dataclass(frozen=True)
class RankOptions:
    device: str | None  # a name, "none" for the CPU, or None for a GPU if there is one
    threads: int  # 0 leaves it to each context
    threads_batch: int  # the same, for prompts
    find_model: Callable[[], StrPath] | None  # this rank's copy, if it is not at rank 0's path


class RankDevice:
    """Ranks on one machine take its GPUs in turn, and each counts on a like share of what it has with others."""

    def __init__(self, options: RankOptions, local_rank: int) -> None:
        self.options = options
        self.n_sharing = 1  # the ranks of this machine that have the same `pool`
        self.device: Device | None = None
        self.pool: str | None = "CPU"  # names its memory. None is for a named device, which is the rank's alone.
        if options.device is not None:
            if options.device.lower() != "none":
                self.device, self.pool = devices.named_device(options.device), None
                devices.require_proven(self.device)
        elif gpus := devices.devices_for_model():
            self.device = gpus[local_rank % len(gpus)]
            self.pool = f"{self.device.name} of {os.environ.get('CUDA_VISIBLE_DEVICES')}"  # as a scheduler may set it

    @property
    def description(self) -> str:
        return self.device.description if self.device else host.cpu_name()

    def memory(self) -> Memory:
        free, total = self.device.memory() if self.device else host.memory()
        return Memory(free // self.n_sharing, total // self.n_sharing)
