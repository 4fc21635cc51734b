"""llama-bench's ways to divide a model among devices, and what it reports of each."""

import argparse
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from pyllama.core.devices.placement import ModelPlacement
from pyllama.runtime.params import llama_model_params, llama_model_tensor_buft_override

from ..flags.devices import NAMED_COUNTS, SPLIT_MODES, add_listing_flag, experts_on_cpu, overrides, shares
from .report import Result

Numbers = Callable[[str], list[int]]


class Division(NamedTuple):
    """A way to divide a model among devices. The fields are named as they are reported."""

    n_gpu_layers: int = 99
    n_cpu_moe: int = 0
    split_mode: str = "layer"
    main_gpu: int = 0
    devices: str = "auto"
    tensor_split: tuple[float, ...] = (0.0,)
    tensor_buft_overrides: tuple[llama_model_tensor_buft_override, ...] = ()

    def model_params(self, use_mmap: bool) -> llama_model_params:
        return llama_model_params(
            devices=None if self.devices == "auto" else self.devices.split("/"),
            tensor_buft_overrides=[*self.tensor_buft_overrides, *experts_on_cpu(self.n_cpu_moe)],
            n_gpu_layers=self.n_gpu_layers,
            split_mode=SPLIT_MODES[self.split_mode],
            main_gpu=self.main_gpu,
            tensor_split=self.tensor_split,
            use_mmap=use_mmap,
        )

    def report(self, placed: ModelPlacement) -> Result:
        """`n_gpu_layers` is the number that was given, or else the layers that are on devices."""
        kinds = dict.fromkeys(re.sub(r"\d+$", "", device.name) for device in placed.devices)
        return self._asdict() | {
            "gpu_info": ", ".join(device.description for device in placed.devices),
            "backends": ",".join(kinds) or "CPU",
            "n_gpu_layers": max(self.n_gpu_layers, placed.n_offloaded) if placed.n_offloaded else 0,
            "tensor_split": "/".join(f"{share:.2f}" for share in self.tensor_split),
            "tensor_buft_overrides": ";".join(f"{o.pattern}={o.buft}" for o in self.tensor_buft_overrides) or "none",
        }


def _split_mode(text: str) -> list[str]:
    if text not in SPLIT_MODES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SPLIT_MODES)}")
    return [text]


def _each(read: Callable[[str], list[Any]]) -> Callable[[str], list[Any]]:
    return lambda text: [value for item in text.split(",") for value in read(item.strip())]


def add_division_flags(parser: argparse.ArgumentParser, numbers: Numbers) -> None:
    def count(text: str) -> list[int]:
        named = NAMED_COUNTS | {str(number): number for number in NAMED_COUNTS.values()}
        return [named[text]] if text in named else numbers(text)

    add_listing_flag(parser)
    lists: tuple[tuple[str, str, str, Callable[[str], list[Any]]], ...] = (
        ("n_gpu_layers", "-ngl --n-gpu-layers", "N", count),
        ("n_cpu_moe", "-ncmoe --n-cpu-moe", "N", numbers),
        ("split_mode", "-sm --split-mode", "MODE", _split_mode),
        ("main_gpu", "-mg --main-gpu", "INDEX", numbers),
        ("devices", "-dev --device", "NAME/...", lambda text: [text]),
        (
            "tensor_split",
            "-ts --tensor-split",
            "N/...",
            lambda text: [(0.0,) if text == "0" else (*shares(text.replace(";", "/")),)],
        ),
        (
            "tensor_buft_overrides",
            "-ot --override-tensor",
            "PATTERN=DEVICE;...",
            lambda text: [(*overrides(text, ";"),) if text else ()],
        ),
    )
    defaults = Division._field_defaults | {"tensor_split": "by free memory", "tensor_buft_overrides": "none"}
    for name, flags, shown, read in lists:
        help = f"(default: {defaults[name]})"
        parser.add_argument(*flags.split(), dest=name, type=_each(read), action="extend", metavar=shown, help=help)


def divisions(args: argparse.Namespace) -> Iterator[Division]:
    """Every combination of the values that were given."""
    values = (getattr(args, name) or [default] for name, default in Division._field_defaults.items())
    found = map(Division._make, product(*values))
    return (one._replace(devices="MPI") for one in found) if args.mpi else found
