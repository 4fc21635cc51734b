"""The machine: its CPU, and how many threads and how much memory this process may use."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMORY = Path("/proc/meminfo")
_CPUS = Path("/sys/devices/system/cpu")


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
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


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
    return min(len(cores), usable_threads())


def total_memory() -> float:
    """Bytes of RAM, or the cgroup's limit if that is lower. Infinite where neither is known."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def memory() -> tuple[int, int]:
    """The bytes that this process could take, and the total. Where nothing is known, every machine counts as large."""
    total = int(min(total_memory(), 1 << 40))
    words = _words(_MEMORY)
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
