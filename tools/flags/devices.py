"""The flags that divide a model, or its draft model, among devices."""

import argparse
import math
import re
from typing import Any

from pyllama.backends import devices
from pyllama.core.devices.placement import ALL_LAYERS, AS_MANY_AS_FIT
from pyllama.errors import PATTERN_FAULTS
from pyllama.runtime import constants as c
from pyllama.runtime.params import llama_model_tensor_buft_override

from .mpi import add_mpi_flags
from .parser import integer_from, switch

SPLIT_MODES = {name: getattr(c, f"LLAMA_SPLIT_MODE_{name.upper()}") for name in ("none", "layer", "row", "tensor")}
NAMED_COUNTS = {"auto": AS_MANY_AS_FIT, "all": ALL_LAYERS}

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_MAX_LAYERS = 4096


def gpu_layers(text: str) -> int:
    if text not in NAMED_COUNTS and not re.fullmatch(r"\d{1,9}|-1|-2", text):
        raise argparse.ArgumentTypeError(f"must be a number of layers, auto or all, not {text!r}")
    return NAMED_COUNTS[text] if text in NAMED_COUNTS else int(text)


def shares(text: str) -> list[float]:
    try:
        values = [float(item) for item in re.split("[,/]", text)]
    except ValueError:
        values = []
    if not any(values) or not all(0 <= value < math.inf for value in values):
        raise argparse.ArgumentTypeError(f"must be shares from 0 up, and not all 0, unlike {text!r}")
    return values


def overrides(text: str, separator: str = ",") -> list[llama_model_tensor_buft_override]:
    """A separator that follows no device is part of a pattern, as in `{1,2}`."""
    found, pending = [], ""
    for piece in text.split(separator):
        pattern, equals, device = (pending + piece).rpartition("=")
        pending = "" if equals and device.isalnum() else pending + piece + separator
        if not pending:
            try:
                re.compile(pattern)
            except PATTERN_FAULTS as error:
                raise argparse.ArgumentTypeError(f"{pattern!r} is no regular expression: {error}") from None
            found.append(llama_model_tensor_buft_override(pattern, device))
    if pending:
        raise argparse.ArgumentTypeError(f"{pending[:-1]!r} is not PATTERN=DEVICE, such as exps=CPU")
    return found


def experts_on_cpu(n_layers: int | None) -> list[llama_model_tensor_buft_override]:
    """Those of the first layers, or for None of them all."""
    layers = "" if n_layers is None else rf"blk\.({'|'.join(map(str, range(min(n_layers, _MAX_LAYERS))))})"
    return [] if n_layers == 0 else [llama_model_tensor_buft_override(layers + _EXPERTS, "CPU")]


class _ListDevices(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        survey = devices.survey()
        print("Available devices:")
        for device in survey.devices:
            free, total = device.memory()
            remark = "" if device.is_gpu else ", used only when named"
            print(f"  {device.name}: {device.description} ({total >> 20} MiB, {free >> 20} MiB free){remark}")
        print("" if survey.devices else "  none\n", *(f"{absence}\n" for absence in survey.absences), sep="", end="")
        parser.exit()


def add_listing_flag(group: argparse._ActionsContainer) -> None:
    group.add_argument("--list-devices", action=_ListDevices, nargs=0, help="show the devices, and why any are missing")


def _add_own_flags(group: argparse._ArgumentGroup, prefix: str, *spellings: str) -> None:
    """Those that a model and its draft model each have."""
    count, named, tensors, experts, first_experts = (flags.split() for flags in spellings)
    add, whose = group.add_argument, " of the draft model" if prefix else ""
    help = f"last layers{whose} to run on GPUs: a number, all, or auto for as many as fit (default)"
    add(*count, dest=f"{prefix}gpu_layers", type=gpu_layers, default=AS_MANY_AS_FIT, metavar="N", help=help)
    help = f"the devices{whose}, or none (default: {'as --device' if prefix else 'every GPU'})"
    add(*named, dest=f"{prefix}devices", metavar="NAME,...", help=help)
    help = f"put the tensors{whose} that match on CPU or on a device"
    add(*tensors, dest=f"{prefix}tensors", type=overrides, action="extend", metavar="PATTERN=DEVICE,...", help=help)
    add(*experts, dest=f"{prefix}cpu_moe", action="store_true", help=f"keep the experts{whose} on the CPU")
    help = "the same, for the first N layers"
    add(*first_experts, dest=f"{prefix}n_cpu_moe", type=integer_from(0), default=0, metavar="N", help=help)


def add_device_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add_listing_flag(group)
    count = "-ngl --gpu-layers --n-gpu-layers"
    _add_own_flags(group, "", count, "-dev --device", "-ot --override-tensor", "-cmoe --cpu-moe", "-ncmoe --n-cpu-moe")
    add(
        "-sm", "--split-mode", choices=SPLIT_MODES, default="layer", help="none uses one GPU; the others split by layer"
    )
    add("-mg", "--main-gpu", type=integer_from(0), default=0, metavar="INDEX", help="that one GPU (default: 0)")
    add("-ts", "--tensor-split", type=shares, metavar="N,...", help="each GPU's share (default: by free memory)")
    switch(
        group, "-kvo --kv-offload", "-nkvo --no-kv-offload", True, "keep keys and values with their layers (default)"
    )
    switch(group, "--op-offload", "--no-op-offload", True, "accepted, with no effect")
    add_mpi_flags(group)


def add_draft_device_flags(group: argparse._ArgumentGroup) -> None:
    _add_own_flags(
        group,
        "draft_",
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
        "-devd --device-draft --spec-draft-device",
        "-otd --override-tensor-draft --spec-draft-override-tensor",
        "-cmoed --cpu-moe-draft --spec-draft-cpu-moe",
        "-ncmoed --n-cpu-moe-draft --spec-draft-ncmoe --spec-draft-n-cpu-moe",
    )


def placement_fields(args: argparse.Namespace, *, draft: bool = False) -> dict[str, Any]:
    """Of llama_model_params. A draft model with devices of its own is split among them by free memory."""
    own = {
        name.removeprefix("draft_"): value for name, value in vars(args).items() if name.startswith("draft_") == draft
    }
    fields = {
        "n_gpu_layers": own["gpu_layers"],
        "devices": own["devices"],
        "tensor_buft_overrides": [
            *(own["tensors"] or ()),
            *experts_on_cpu(None if own["cpu_moe"] else own["n_cpu_moe"]),
        ],
    }
    if not draft or own["devices"] is None:
        fields |= {"devices": args.devices, "split_mode": SPLIT_MODES[args.split_mode]}
        fields |= {"main_gpu": args.main_gpu, "tensor_split": args.tensor_split}
        if args.mpi:  # a draft model stays on rank 0
            fields |= {"tensor_split": None} if draft else {"devices": "MPI"}
    return fields
