"""Counts the passes that a device finishes. Metal drops one that runs out of time or memory, and wgpu does not say."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyllama.backends.webgpu.native import Dispatch, NativeDevice, WebGpuError

_COUNTING = """
@group(0) @binding(0) var<storage, read_write> finished: u32;
@compute @workgroup_size(1) fn count() { finished += 1u; }
"""


class CountedPasses:
    def __init__(self, device: NativeDevice) -> None:
        self._device, self.buffer = device, device.buffer(4, "storage")
        pipeline = device.pipeline(_COUNTING, ["writable"])
        self._last = Dispatch(pipeline.handle, device.bind_group(pipeline.layout, [(self.buffer, 0, 4)]), 1)
        self.finished = np.zeros(1, np.uint32)  # for `buffer` to be read into
        self._checked = self.unchecked = 0

    def record(self, dispatches: Sequence[Dispatch]) -> Any:
        return self._device.record([*dispatches, self._last])

    def submit(self, commands: Any) -> None:
        self._device.submit(commands)
        self.unchecked += 1

    def check(self) -> None:
        """Call this once `finished` has been read."""
        lost = (self._checked + self.unchecked - self.finished.item()) % 2**32
        self._checked, self.unchecked = self.finished.item(), 0
        if lost:
            raise WebGpuError(
                "the system stopped some of its work, for lack of time or memory; try a lower -ngl or -ub"
            )
