"""llama-bench's profile on GPUs: each kernel's time, beside the least that the device's limits allow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache

from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.limits import GpuLimits, measure_limits
from pyllama.backends.gpu.profile import GpuProfile
from pyllama.errors import ArgumentError
from pyllama.ggml.backend import Device

from .profile import limits_text

_limits = cache(measure_limits)


def gpus_to_profile(devices: Sequence[Device]) -> list[GpuDevice]:
    gpus = [device for device in devices if isinstance(device, GpuDevice)]
    if len(gpus) < len(devices):
        raise ArgumentError("--profile measures only this process's CPU and GPUs: leave out --mpi")
    return gpus


def kernel_table(profile: GpuProfile, limits: GpuLimits, seconds: float) -> str:
    """`seconds` is the whole time of a run like the one that was profiled."""
    costs = dict(sorted(profile.costs().items(), key=lambda item: -item[1].seconds))
    total = max(seconds, profile.device_seconds)

    def row(name: str, own: float, rest: str = "") -> str:
        return f"{name:36} {1e3 * own:9.2f} {own / total:6.1%} {rest}".rstrip()

    def against(own: float, floor: float, count: int) -> str:
        return f"{count:8} {1e6 * own / count:9.1f} {1e6 * floor / count:9.2f} {own / floor:7.1f}"

    lines = [
        f"Limits: {limits_text(limits.rates)}. An idle kernel takes {1e6 * limits.launch_seconds:.1f} us. "
        f"Timing added {1e6 * profile.overhead:.1f} us to each, which is taken off.",
        f"{'kernel':36} {'ms a run':>9} {'share':>6} {'launches':>8} {'us each':>9} {'floor':>9} {'ratio':>7}  bound",
    ]
    for name, cost in costs.items():
        reading, multiplying = limits.rates.floors(cost)
        bound = "memory" if reading >= multiplying else "int8" if cost.in_bytes else "float32"
        rest = against(cost.seconds, max(reading, multiplying), profile.launches[name])
        lines.append(row(name, cost.seconds, f"{rest}  {bound}"))
    floor = sum(max(limits.rates.floors(cost)) for cost in costs.values())
    return "\n".join(
        [
            *lines,
            row("between kernels", max(profile.device_seconds - sum(cost.seconds for cost in costs.values()), 0.0)),
            row("off this device", total - profile.device_seconds),
            row("total", total, against(total, floor, profile.launches.total()) if costs else ""),
        ]
    )


def gpu_profiles(title: str, gpus: Sequence[GpuDevice], run: Callable[[], object], seconds: float) -> Iterator[str]:
    """A table for each device. `run` is called twice more, so that the test's own figures are not slowed."""
    profiles = [GpuProfile(gpu.library) for gpu in gpus]
    for each in (False, True):
        with ExitStack() as stack:
            for profile in profiles:
                stack.enter_context(profile.recording(each=each))
            run()
    for gpu, profile in zip(gpus, profiles, strict=True):
        yield f"\n{title}, {gpu}.\n{kernel_table(profile, _limits(gpu.library), seconds)}"
