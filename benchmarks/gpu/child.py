"""What runs in the command's children: `python -m benchmarks.gpu.child FLAGS TASK [ARGUMENT ...]`.

FLAGS are the command's own, as one word. A task prints its results as lines of JSON.
"""

import argparse
import faulthandler
import json
import shlex
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import include_api as api
from benchmarks.gpu import options, sweep
from pyllama.backends.devices import default_devices, named_device, survey
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.limits import measure_limits

ITEM_SECONDS = 60  # for one small case, check or setting, with its compiling
# Tokens at once: enough that experts are tiled too, a few, and one.
_LOGITS_BATCHES = (72, 3, 1, 1, 1)


def command(args: argparse.Namespace, task: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", "benchmarks.gpu.child", shlex.join(args.argv), task, *arguments]


def _device(args: argparse.Namespace) -> GpuDevice:
    if device := named_device(args.device) if args.device else next(iter(default_devices()), None):
        return device
    devices, absences = survey()
    hints = [f"--device can name {device.name}" for device in devices]
    raise SystemExit(f"error: there is no GPU ({'; '.join(hints + absences)})")


def _report(record: dict[str, Any]) -> None:
    print(json.dumps(record), flush=True)


def _report_each(items: Iterable[Callable[[], dict[str, Any]]], start: str, seconds: str) -> None:
    """An exception ends the child too, since a fault in a kernel spoils the device's context."""
    for item in islice(items, int(start), None):
        faulthandler.dump_traceback_later(float(seconds), exit=True)
        _report(item())
    faulthandler.cancel_dump_traceback_later()


def describe(args: argparse.Namespace) -> None:
    """The limits come second, so that a device whose kernels fail is still checked."""
    device = _device(args)
    _report({"name": device.name, "description": device.description, **device.memory()._asdict()})
    rates, launch_seconds = measure_limits(device.library)
    _report(rates._asdict() | {"launch_seconds": launch_seconds})


def write(args: argparse.Namespace, index: str, path: str) -> None:
    args.models[int(index)].write(Path(path))


def small_cases(args: argparse.Namespace, seconds: str, start: str) -> None:
    from tests.gpu.running import check_case
    from tests.gpu.small_cases import CUDA_CASES

    def check(build: Callable[..., Any]) -> dict[str, Any]:
        check_case(_device(args), build)
        return {}

    _report_each((partial(check, build) for build in CUDA_CASES.values()), start, seconds)


def logits(args: argparse.Namespace, path: str) -> None:
    """The distance of the device's logits from the CPU's, over their size: the median for the worst size of batch."""

    def of(devices: list[GpuDevice]) -> list[np.ndarray]:
        params = api.llama_model_params(devices=devices, n_gpu_layers=999, use_extra_bufts=False)
        model, rng, found = api.llama_model_load_from_file(path, params), np.random.default_rng(0), []
        ctx = api.llama_init_from_model(model, api.llama_context_params(n_ctx=sum(_LOGITS_BATCHES)))
        for size in _LOGITS_BATCHES:
            tokens = rng.integers(api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)), size=size)
            batch = api.llama_batch_get_one(tokens)
            batch.logits = np.ones(size, np.int8)
            if api.llama_decode(ctx, batch):
                raise SystemExit("error: a batch did not fit")
            found.append(api.llama_get_logits(ctx).reshape(size, -1))
        return found

    pairs = zip(of([_device(args)]), of([]), strict=True)
    errors: dict[int, list[float]] = {}
    for own, cpu in pairs:
        errors.setdefault(len(own), []).extend(np.linalg.norm(own - cpu, axis=1) / np.linalg.norm(cpu, axis=1))
    _report({"error": float(np.max([*map(np.median, errors.values())]))})


def time_settings(args: argparse.Namespace, limits: str, seconds: str, start: str) -> None:
    sweeper = sweep.Sweeper(_device(args), args.sizes.cold_bytes, json.loads(limits))
    trials = sweep.trials(args.sweep, args.models, args.sizes.depth)
    _report_each((partial(sweeper.measure, *trial) for trial in trials), start, seconds)


def bench(args: argparse.Namespace, *flags: str) -> None:
    from tools import entry

    sys.argv[1:] = flags
    sys.exit(entry.bench())


def main() -> None:
    flags, task, *arguments = sys.argv[1:]
    args = options.parse(shlex.split(flags))
    if args.emulate_cuda:
        from tests.gpu.cuda import emulation

        emulation.install()
    tasks = (describe, write, small_cases, logits, time_settings, bench)
    next(one for one in tasks if one.__name__ == task)(args, *arguments)


if __name__ == "__main__":
    main()
