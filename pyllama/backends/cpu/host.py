"""The machine: its CPU, and how many threads and how much memory this process may use.

Linux tells all that in files. Elsewhere psutil asks the system.
"""

import importlib
import math
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMORY = Path("/proc/meminfo")
_CPUS = Path("/sys/devices/system/cpu")


def _psutil() -> Any:
    """None on Linux, where it is neither needed nor installed."""
    return None if sys.platform == "linux" else importlib.import_module("psutil")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> list[Path]:
    """This process's cgroup and those above it, in version 2 and in version 1's tree for `controller`."""
    folders = []
    for _, controllers, path in (line.split(":", 2) for line in _words(_OWN_CGROUPS) if line.count(":") >= 2):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [_CGROUP / (controllers and controller) / part for part in (own, *own.parents)]
    return folders


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    has_mask = (psutil := _psutil()) and hasattr(psutil.Process, "cpu_affinity")  # macOS has none
    return set((has_mask and psutil.Process().cpu_affinity()) or range(os.cpu_count() or 1))


def usable_threads() -> int:
    """The most threads that can run at once, given the affinity mask and any cgroup quota."""
    limits = [len(_allowed_cpus())]
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def default_threads() -> int:
    """One for each physical core: a second thread on a core shares the units that kernels already fill."""
    cores = {tuple(_words(_CPUS / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in _allowed_cpus()}
    physical = (psutil := _psutil()) and psutil.cpu_count(logical=False)
    return min(physical or len(cores), usable_threads())


def _process_limits() -> list[int]:
    """A limit on addresses counts half, because it must hold a mapped file as well as any copy of it."""
    try:
        import resource
    except ImportError:  # Windows
        return []
    data, addresses = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return [limit // share for limit, share in ((data, 1), (addresses, 2)) if limit != resource.RLIM_INFINITY]


def total_memory() -> int:
    """Bytes of RAM, or the limit of the cgroup or the process if that is lower."""
    psutil = _psutil()
    ram = psutil.virtual_memory().total if psutil else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits: list[int] = [ram, *_process_limits()]
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def memory() -> tuple[int, int]:
    """The bytes that this process could take, and the total."""
    total, words = total_memory(), _words(_MEMORY)
    if psutil := _psutil():
        return min(psutil.virtual_memory().available, total), total
    return min(int(words[words.index("MemAvailable:") + 1]) << 10, total) if "MemAvailable:" in words else total, total


def cpu_name() -> str:
    """Virtual machines often give only a brand, so the family and model numbers follow where they are known."""
    try:
        info = dict(
            re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        )
    except OSError:
        info = {}
    name = info.get("model name") or platform.processor() or platform.machine()
    is_vague = "cpu family" in info and not re.search(r"\d", name)
    return f"{name} (family {info['cpu family']}, model {info.get('model')})" if is_vague else name
