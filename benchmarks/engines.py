"""The engines that are compared, and the taking of turns. Machines drift, so only ratios within a round count."""

import json
import random
import re
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp

import pyllama

Timer = Callable[[str], float]  # tokens a second in a test: ppN, tgN, or either with @DEPTH
Speeds = dict[str, list[float]]  # by engine, then by round

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENCE, None)


def _parse(test: str) -> tuple[bool, int, int]:
    match = re.fullmatch(r"(pp|tg)(\d+)(?:@(\d+))?", test)
    assert match, test
    return match[1] == "pp", int(match[2]), int(match[3] or 0)


def _timer(api: Any, ctx: Any) -> Timer:
    memory = api.llama_get_memory(ctx)

    def decode(count: int, at_once: int) -> None:
        for start in range(0, count, at_once):
            tokens = random.choices(range(100, 20_000), k=min(at_once, count - start))
            arguments = (tokens,) if api is pyllama else ((api.llama_token * len(tokens))(*tokens), len(tokens))
            if api.llama_decode(ctx, api.llama_batch_get_one(*arguments)):
                raise SystemExit("a decode failed")
            api.llama_get_logits_ith(ctx, -1)

    def tokens_per_second(test: str) -> float:
        is_prompt, count, depth = _parse(test)
        api.llama_memory_seq_rm(memory, 0, depth, -1)
        decode(depth - api.llama_memory_seq_pos_max(memory, 0) - 1, 512)
        started = time.perf_counter()
        decode(count, 512 if is_prompt else 1)
        return count / (time.perf_counter() - started)

    for warm_up in ("pp32", "tg4"):
        tokens_per_second(warm_up)
    return tokens_per_second


@contextmanager
def libraries(path: Path, threads: int, tests: Sequence[str]) -> Iterator[dict[str, Timer]]:
    """pyllama, and llama.cpp with each of its two attention paths."""
    timers = {}
    with ExitStack() as cleanup:
        for api, flash_by_name in ((pyllama, {"pyllama": 1}), (llama_cpp, {"llama.cpp": 0, "llama.cpp -fa": 1})):
            api.llama_backend_init()
            model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
            if not model:
                raise SystemExit(f"llama.cpp cannot load {path}")
            cleanup.callback(api.llama_model_free, model)
            for name, flash in flash_by_name.items():
                params = api.llama_context_default_params()
                params.n_ctx = max(sum(_parse(test)[1:]) for test in tests) + 64
                params.n_threads, params.n_threads_batch, params.flash_attn_type = threads, threads, flash
                ctx = api.llama_init_from_model(model, params)
                cleanup.callback(api.llama_free, ctx)
                timers[name] = _timer(api, ctx)
        yield timers


def bench_program(command: str, path: Path, threads: int) -> Timer:
    """Any llama-bench, with flags of its own. Forks disagree on the flag for depth, so it gets no such tests."""

    def tokens_per_second(test: str) -> float:
        is_prompt, count, _ = _parse(test)
        flags = [
            "-m",
            path,
            "-t",
            threads,
            "-r",
            1,
            "-o",
            "json",
            "-p",
            count * is_prompt,
            "-n",
            count * (not is_prompt),
        ]
        output = subprocess.run([*shlex.split(command), *map(str, flags)], capture_output=True, check=True).stdout
        return float(json.loads(output[output.index(b"[") :])[0]["avg_ts"])

    return tokens_per_second


def take_turns(timers: Mapping[str, Timer], test: str, rounds: int) -> Speeds:
    speeds: Speeds = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(0.2)  # until the last engine's threads stop spinning
            speeds[name].append(timer(test))
    return speeds


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def faster_llama_cpp(speeds: Speeds) -> list[float]:
    return max(speeds["llama.cpp"], speeds["llama.cpp -fa"], key=statistics.median)
