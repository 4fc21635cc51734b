"""llama-bench: measures a model's speed of prefill and generation."""

import argparse
import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from itertools import product
from pathlib import Path

import pyllama
from pyllama.backends.cpu.host import cpu_name, default_threads, usable_threads
from pyllama.backends.cpu.limits import measure_limits
from pyllama.backends.cpu.profile import Profile
from pyllama.core.memory.kv_cache import CACHE_TYPES
from pyllama.core.model import Model
from pyllama.errors import ArgumentError
from pyllama.runtime.model import describe, open_model
from pyllama.runtime.offload import budget_of

from ..console import note, write
from ..flags.mpi import add_mpi_flags, run_model_tool
from ..flags.parser import Parser, integer_from
from ..flags.source import add_hub_flags, find_model, hub_options
from .devices import Division, add_division_flags, divisions
from .profile import profile_table
from .report import FIXED_FIELDS, Result, report, statistics_of, test_name
from .timing import Bench, Test, by_context

_MAX_VALUES = 1000  # in one range

# Each flag that takes a list of numbers: its field, its spellings, its lowest value and its default.
_LISTS = (
    ("n_prompt", "-p --n-prompt", 0, 512),
    ("n_gen", "-n --n-gen", 0, 128),
    ("n_depth", "-d --n-depth", 0, 0),
    ("n_parallel", "-npl --n-parallel", 1, 1),
    ("n_batch", "-b --batch-size", 1, 2048),
    ("n_ubatch", "-ub --ubatch-size", 1, 512),
    ("n_threads", "-t --threads", 1, default_threads()),
    ("use_mmap", "-mmp --mmap", 0, 1),
    ("no_kv_offload", "-nkvo --no-kv-offload", 0, 0),
    ("no_op_offload", "-nopo --no-op-offload", 0, 0),
    ("flash_attn", "-fa --flash-attn", 0, 1),
)
_OPTIONAL_COLUMNS = (
    *("n_batch", "n_ubatch", "type_k", "type_v"),
    *Division._fields,
    *("no_kv_offload", "flash_attn", "use_mmap", "no_op_offload"),
)


def _number_list(lowest: int) -> Callable[[str], list[int]]:
    def numbers(text: str) -> list[int]:
        values: list[int] = []
        for item in text.split(","):
            match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?:([+*])(\d{1,9}))?)?", item.strip())
            if not match or int(match[1]) < lowest:
                raise argparse.ArgumentTypeError(f"{item!r} is not N, A-B, A-B+STEP or A-B*FACTOR, from {lowest} up")
            run, last, step = [int(match[1])], int(match[2] or match[1]), int(match[4] or 1)
            while len(run) <= _MAX_VALUES and (value := run[-1] * step if match[3] == "*" else run[-1] + step) <= last:
                run.append(value)
            if len(run) > _MAX_VALUES or run[0] > last:
                raise argparse.ArgumentTypeError(f"the range {item} must rise, in at most {_MAX_VALUES} values")
            values += run
        return values

    return numbers


def _pair(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"\d{1,9},\d{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not PP,TG")
    prompt, generated = map(int, text.split(","))
    return prompt, generated


def _cache_types(text: str) -> list[str]:
    if unknown := set(text.split(",")) - CACHE_TYPES.keys():
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(CACHE_TYPES)}")
    return text.split(",")


def _names(text: str) -> list[str]:
    return [text] if os.path.exists(text) else text.split(",")


def _parser() -> Parser:
    parser = Parser(
        "llama-bench", "Measure a model's speed. Give several values as 1,2,4, as 1-8*2, or by repeating a flag."
    )
    add = parser.add_argument
    add("-m", "--model", type=_names, action="extend", default=[], metavar="PATH", help="GGUF files or folders")
    add("-hf", "-hfr", "--hf-repo", type=_names, action="extend", default=[], metavar="USER/MODEL[:QUANT]")
    add("-hff", "--hf-file", metavar="FILE", help="a file of the repository, in place of QUANT")
    add_hub_flags(parser)
    for name, spellings, lowest, default in _LISTS:
        add(
            *spellings.split(),
            dest=name,
            type=_number_list(lowest),
            action="extend",
            metavar="N",
            help=f"(default: {default})",
        )
    add_division_flags(parser, _number_list(0))
    add_mpi_flags(parser)
    for letter in "kv":
        flags = f"-ct{letter}", f"--cache-type-{letter}"
        add(*flags, dest=f"type_{letter}", type=_cache_types, action="extend", metavar="TYPE", help="(default: f16)")
    add("-pg", "--prompt-and-gen", type=_pair, action="append", default=[], metavar="PP,TG", help="time both together")
    add("-r", "--repetitions", type=integer_from(1), default=5, metavar="N", help="(default: 5)")
    add("-o", "--output", choices=("md", "csv", "json", "jsonl"), default="md", help="(default: md)")
    add("--no-warmup", action="store_true", help="time the first run too")
    add(
        "--profile",
        action="store_true",
        help="give each op's or GPU kernel's time on standard error, beside the limits",
    )
    add("--progress", action="store_true", help="name each test on standard error")
    return parser


def _measured(args: argparse.Namespace, path: Path, model: Model, tests: Sequence[Test]) -> Iterator[Result]:
    """Each test's own fields. Its profile follows, so that a failure there does not lose them."""
    gpus = []
    if args.profile and (devices := model.placement.devices):
        from . import gpu_profile

        gpus = gpu_profile.gpus_to_profile(devices)
    profile = Profile() if args.profile and not gpus else None
    for sharing in by_context(tests):
        bench = None
        for test in sharing:
            if args.progress:
                note(f"{path}: {test}")
            started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            bench = bench or Bench(model, sharing, profile)
            samples = bench.samples(test, args.repetitions, warm_up=not args.no_warmup)
            yield asdict(test) | {"test_time": started} | statistics_of(samples, test.n_tokens)
            title = f"{path.name}, {test_name(asdict(test))}"
            if profile:
                title, limits = f"{title}, {test.n_threads} threads", measure_limits(test.n_threads)
                note(profile_table(title, profile, limits, sum(samples) / 1e9, len(samples)))
            elif gpus:
                run = partial(bench.run, test.n_prompt, test.n_gen)
                note("\n".join(gpu_profile.gpu_profiles(title, gpus, run, statistics.median(samples) / 1e9)))
        if bench:
            bench.close()


def _results(args: argparse.Namespace, paths: Sequence[Path], tests: Sequence[Test]) -> Iterator[Result]:
    budgets = [budget_of(test.context_params()) for test in tests]
    budget = max(budgets, key=lambda one: (one.offload_kqv, one.n_ctx))
    budget = budget._replace(
        n_ubatch=max(one.n_ubatch for one in budgets), n_seq_max=max(one.n_seq_max for one in budgets)
    )
    for path, use_mmap, division in product(paths, args.use_mmap, divisions(args)):
        model = open_model(path, division.model_params(bool(use_mmap)), budget)
        for measured in _measured(args, path, model, tests):
            if args.n_parallel == [1]:  # llama.cpp has no such field
                del measured["n_parallel"]
            yield {
                "build_commit": f"pyllama-{pyllama.__version__}",
                "build_number": 0,
                "cpu_info": cpu_name(),
                "gpu_info": "",
                "backends": "CPU",
                "model_filename": str(path),
                "model_type": describe(model),
                "model_size": model.nbytes,
                "model_n_params": model.n_params,
                **dict.fromkeys(("n_batch", "n_ubatch", "n_threads")),  # here for their order
                **FIXED_FIELDS,
                **measured,
                "use_mmap": bool(use_mmap),
                **division.report(model.placement),
            }
        del model  # before the next is loaded


def _run(args: argparse.Namespace) -> None:
    varied = [name for name in _OPTIONAL_COLUMNS if getattr(args, name)]
    for name, _, _, default in _LISTS:
        setattr(args, name, getattr(args, name) or [default])
    sizes = [*((n, 0) for n in args.n_prompt), *((0, n) for n in args.n_gen), *args.prompt_and_gen]
    types = args.type_k or ["f16"], args.type_v or ["f16"]
    settings = product(args.n_batch, args.n_ubatch, args.n_threads, *types, args.flash_attn)
    lists = args.no_kv_offload, args.no_op_offload, settings, args.n_parallel, args.n_depth, sizes
    tests = [
        Test(b, ub, t, k, v, bool(fa), pp, tg, d, bool(nkvo), nopo, npl)
        for nkvo, nopo, (b, ub, t, k, v, fa), npl, d, (pp, tg) in product(*lists)
        if pp or tg
    ]
    if max(args.n_threads) > usable_threads():
        note(f"warning: no more than {usable_threads()} threads run here, whatever the table says")
    if not tests:
        raise ArgumentError("there is nothing to measure: -p and -n are both 0")
    hub = hub_options(args)
    sources = [(path, None) for path in args.model] + [(None, repository) for repository in args.hf_repo]
    paths = [find_model(path, repository, hub) for path, repository in sources or [(None, None)]]
    for text in report(_results(args, paths, tests), args.output, varied):
        write(text)


def main(argv: Sequence[str] | None = None) -> int:
    return run_model_tool(_parser(), argv, _run)
