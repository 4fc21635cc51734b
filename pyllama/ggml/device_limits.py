"""What placement must know of a device, beside the size of its memory."""

import sys
from typing import NamedTuple

from pyllama.ggml.backend import Device


class DeviceLimits(NamedTuple):
    drives_display: bool = False
    is_unified: bool = False  # its memory is the CPU's
    max_weight_bytes: int = sys.maxsize  # of one tensor
    max_state_bytes: int = sys.maxsize  # of one tensor that kernels write, such as a layer's keys


_NONE = DeviceLimits()


def limits_of(device: Device | None) -> DeviceLimits:
    """A device need not have the attribute `limits`."""
    return getattr(device, "limits", _NONE)
