"""The command's flags, which its children get too."""

import argparse
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import files
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.sweep import DEFAULT_SWEEPS, parse_sweep

STAGES = ("checks", "sanitizer", "speed", "logits", "depth", "sequences", "baselines", "sweep")


class Sizes(NamedTuple):
    prompt: int = 512
    generated: int = 128
    depth: int = 16384
    sequences: tuple[int, ...] = (8, 32)
    sequence_depth: int = 128  # each has read so many tokens before it generates
    repetitions: int = 3
    cold_bytes: int = 256 << 20  # that a sweep reads before it reads any again, which is more than a card's cache holds


TINY = Sizes(prompt=12, generated=2, depth=70, sequences=(2, 9), sequence_depth=2, repetitions=1, cold_bytes=1 << 16)


def _some_of(known: Sequence[str]):
    def names(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(text.split(",")))

    return names


def _command(text: str) -> list[str]:
    words = shlex.split(text)
    if not words or not (program := shutil.which(words[0])):
        raise argparse.ArgumentTypeError(f"{text!r} does not begin with a program")
    return [str(Path(program).absolute()), *words[1:]]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description="Check and measure a GPU, in limited time."
    )
    add = parser.add_argument
    add("--device", help="such as CUDA0 or WebGPU0 (default: the first GPU)")
    add("--seconds", type=_positive, default=560, help="for the whole run (default: %(default)s)")
    add("--only", type=_some_of(STAGES), default=STAGES, metavar="STAGE,...", help=f"of {', '.join(STAGES)}")
    add("--models", type=_some_of([*MODELS]), default=[*MODELS], metavar="NAME,...", help=f"of {', '.join(MODELS)}")
    add("-k", dest="checks", default="", metavar="EXPRESSION", help="only these checks, as pytest's -k chooses them")
    add("--other", type=_command, metavar="COMMAND", help="another build's llama-bench, with flags of its own")
    help = "its llama-batched-bench, for several sequences (default: the one beside it)"
    add("--other-batched", type=_command, metavar="COMMAND", help=help)
    add("--rounds", type=_positive, default=3, help="of turns with it at no depth, if there is time (default: 3)")
    help = f"time each combination (default: {' and '.join(map(repr, DEFAULT_SWEEPS))})"
    add("--sweep", type=parse_sweep, action="append", metavar="'WORK NAME=N,N ...'", help=help)
    add("--sanitizer", type=_command, metavar="COMMAND", help="(default: compute-sanitizer, if it is on the PATH)")
    add("--out", type=Path, default=files.FOLDER.with_name("gpu"), help="for logs and JSON (default: build/gpu)")
    add("--folder", type=Path, default=files.FOLDER, help="where models are kept (default: build/models)")
    add("--tiny", action="store_true", help="a rehearsal, with tiny models and counts")
    add("--emulate-cuda", action="store_true", help="in place of NVIDIA's driver")
    args = parser.parse_args(argv)
    args.argv, args.sizes = list(argv), TINY if args.tiny else Sizes()
    args.models = [MODELS[name].tiny() if args.tiny else MODELS[name] for name in args.models]
    args.sweep = args.sweep or list(map(parse_sweep, DEFAULT_SWEEPS))
    if not args.sanitizer and (found := shutil.which("compute-sanitizer")):
        args.sanitizer = [found]
    if args.other and not args.other_batched:
        beside = shutil.which("llama-batched-bench", path=Path(args.other[0]).parent)
        args.other_batched = beside and [beside]
    return args
