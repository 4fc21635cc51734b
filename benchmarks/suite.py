"""Measures pyllama in turns with its peers, and rewrites the figures and the chart in docs/performance.md."""

import argparse
import json
import random
import re
import statistics
import sys
import time
from pathlib import Path

import pyllama
from benchmarks import engines, files, pages, startup
from pyllama.backends.cpu.host import cpu_name
from pyllama.backends.cpu.limits import read_limit

USUAL = ("pp512", "tg64")
RUNS = {
    ("1.7B", "Q4_0"): USUAL,
    ("1.7B", "Q4_K_M"): USUAL,
    ("1.7B", "Q8_0"): USUAL,
    ("135M", "Q4_0"): USUAL,
    ("135M", "F16"): USUAL,
    ("135M", "Q8_0"): (*USUAL, "pp512@4096", "tg64@4096"),
}


def against_peers(args: argparse.Namespace) -> str:
    rows, ratios = [], {}
    for (size, type), tests in RUNS.items():
        path = files.model(size, type)
        other = {args.other_name: engines.bench_program(args.other, path, args.threads)} if args.other else {}
        with engines.libraries(path, args.threads, tests) as timers:
            for test in tests:
                speeds = engines.take_turns(timers | ({} if "@" in test else other), test, args.rounds)
                peers = {"llama.cpp": engines.faster_llama_cpp(speeds)} | {n: speeds[n] for n in other if n in speeds}
                each = {name: engines.median_ratio(speeds["pyllama"], theirs) for name, theirs in peers.items()}
                row = [f"{size} {type}", test, f"{statistics.median(speeds['pyllama']):.1f}"]
                for name in ("llama.cpp", *other):
                    row += [f"{statistics.median(peers[name]):.1f}", f"{each[name]:.2f}"] if name in peers else ["", ""]
                print(*row, flush=True)
                rows.append(row)
                ratios[f"{size} {type} {test}"] = each
    chart = pages.ratio_chart(f"pyllama's speed as a multiple of its peers', on {cpu_name()}", ratios)
    (pages.DOCS / "speed.svg").write_text(chart, encoding="utf-8")
    headings = ["Model", "Test", "pyllama", "llama.cpp", "Ratio", *([args.other_name, "Ratio"] if args.other else [])]
    return pages.table(headings, rows, text_columns=2)


class Generation:
    """Times a model's generation, for any number of sequences at once."""

    def __init__(self, path: Path, threads: int) -> None:
        model = pyllama.llama_model_load_from_file(path, pyllama.llama_model_default_params())
        params = pyllama.llama_context_params(n_seq_max=4, n_threads=threads, n_threads_batch=threads)
        self.ctx, self.weight_bytes = pyllama.llama_init_from_model(model, params), pyllama.llama_model_size(model)

    def tokens_per_second(self, sequences: int, steps: int = 32) -> float:
        pyllama.llama_memory_clear(pyllama.llama_get_memory(self.ctx), False)
        batch = pyllama.llama_batch_init(sequences, 0, 1)
        for position in range(steps + 1):
            if position == 1:  # the first step builds the plan
                started = time.perf_counter()
            batch.n_tokens = 0
            for sequence in range(sequences):
                pyllama.llama_batch_add(batch, random.randrange(100, 20_000), position, [sequence], True)
            if pyllama.llama_decode(self.ctx, batch):
                raise SystemExit("a decode failed")
        return sequences * steps / (time.perf_counter() - started)


def cli_over_bench(path: Path, threads: int) -> float:
    flags = ("-m", path, "-t", threads, "-n", 256)
    timings = files.run("llama-cli", *flags, "-no-cnv", "-p", "The", "--ignore-eos", "--show-timings").stderr
    [bench] = json.loads(files.run("llama-bench", *flags, "-p", 0, "-r", 1, "-o", "json").stdout)
    return float(re.findall(r"Generation: (\S+)", timings)[-1]) / float(bench["avg_ts"])


def by_itself(args: argparse.Namespace) -> str:
    rows, rounds = [], range(args.rounds)
    for type in ("Q4_0", "Q4_K_M", "Q8_0"):
        run = Generation(files.model("1.7B", type), args.threads)
        shares = [run.tokens_per_second(1) * run.weight_bytes / read_limit(args.threads) for _ in rounds]
        rows.append([f"1.7B {type}: weights moved while generating, over memory bandwidth", statistics.median(shares)])
        if type == "Q4_K_M":
            gains = [run.tokens_per_second(4) / run.tokens_per_second(1) for _ in rounds]
            rows.append([f"1.7B {type}: tokens a second of four sequences, over one's", statistics.median(gains)])
    shares = [cli_over_bench(files.model("135M", "Q8_0"), args.threads) for _ in range(3 * args.rounds)]
    rows.append(["135M Q8_0: `llama-cli` with default sampling, over `llama-bench`", statistics.median(shares)])
    return pages.table(["Measure", "Ratio"], [[label, f"{ratio:.2f}"] for label, ratio in rows])


def starting(args: argparse.Namespace) -> str:
    rows = [
        [f"{size} {type}", *startup.measure(files.model(size, type), sys.executable, 3 * args.rounds)]
        for size, type in (("135M", "Q8_0"), ("1.7B", "Q4_K_M"))
    ]
    return pages.table(["Model", *startup.HEADINGS], rows)


SECTIONS = {"speed": against_peers, "limits": by_itself, "start-up": starting}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", metavar="COMMAND", help="another build's llama-bench, with any flags of its own")
    parser.add_argument("--other-name", default="other build")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=SECTIONS, action="append", help="measure only this section")
    args = parser.parse_args()
    for name in args.only or SECTIONS:
        text = SECTIONS[name](args)
        print(text, flush=True)
        pages.replace_section("performance.md", name, f"{pages.setting(args)}\n\n{text}")


if __name__ == "__main__":
    main()
