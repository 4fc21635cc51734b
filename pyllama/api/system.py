"""Start-up, and what this build and this machine can do."""

import logging
import time

from pyllama.backends import devices
from pyllama.backends.cpu.host import default_threads
from pyllama.backends.cpu.isa import choose_isa
from pyllama.core.running.context import MAX_SEQUENCES
from pyllama.errors import ArgumentError
from pyllama.runtime import constants as c

log = logging.getLogger(__name__)


def llama_backend_init() -> None:
    """Checks the choice of instruction set. Everything else is set up on first use."""
    choose_isa()


def llama_backend_free() -> None:
    """There is nothing global to free: threads and memory belong to contexts and models."""


def llama_numa_init(numa: int) -> None:
    """Accepted, with no effect: the system places threads and memory."""
    if numa != c.GGML_NUMA_STRATEGY_DISABLED:
        log.info("the NUMA strategy %s has no effect here", numa)


def llama_max_devices() -> int:
    return 16


def llama_max_tensor_buft_overrides() -> int:
    return 4096


def llama_flash_attn_type_name(flash_attn_type: int) -> str:
    names = {
        c.LLAMA_FLASH_ATTN_TYPE_AUTO: "auto",
        c.LLAMA_FLASH_ATTN_TYPE_DISABLED: "disabled",
        c.LLAMA_FLASH_ATTN_TYPE_ENABLED: "enabled",
    }
    if flash_attn_type not in names:
        raise ArgumentError(f"{flash_attn_type!r} is no LLAMA_FLASH_ATTN_TYPE")
    return names[flash_attn_type]


def llama_time_us() -> int:
    return time.perf_counter_ns() // 1000


def llama_max_parallel_sequences() -> int:
    return MAX_SEQUENCES


def llama_supports_mmap() -> bool:
    return True


def llama_supports_mlock() -> bool:
    return False


def llama_supports_gpu_offload() -> bool:
    """Whether a GPU was found."""
    return bool(devices.default_devices())


def llama_supports_rpc() -> bool:
    return False


def llama_print_system_info() -> str:
    isa = choose_isa()
    features = "".join(f"{feature.upper()} = 1 | " for feature in isa.features)
    gpus = "".join(f" {device.name} : {device.description} |" for device in devices.default_devices())
    return f"CPU : KERNELS = {isa.name} | {features}THREADS = {default_threads()} |{gpus}"
