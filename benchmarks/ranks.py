"""Two MPI ranks of one thread each, in turns with one such process: speed, peak memory, and what a token sends."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import pyllama
from benchmarks import files, pages
from pyllama.backends.cpu.host import cpu_name
from pyllama.runtime.mpi import current_job

HEADINGS = ("Measure", "One process", "Two ranks", "Ratio")
TESTS = {"pp2048": ("-p", 2048, "-n", 0), "tg64": ("-p", 0, "-n", 64)}
_PEAK = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print("peak", usage.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def bench(launcher: list[str], path: Path, test: str) -> tuple[float, float]:
    """Tokens a second, and the MiB of the process that peaked highest."""
    flags = "-m", path, "-t", 1, "-r", 1, "-o", "json", "-dev", "none", *TESTS[test], *(["--mpi"] if launcher else [])
    command = [*launcher, sys.executable, "-c", _PEAK, files.tool("llama-bench"), *map(str, flags)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    peaks = [int(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("peak ")]
    return json.loads(done.stdout)[0]["avg_ts"], max(peaks) / 1024


def print_traffic(path: Path) -> None:
    """Every rank runs this."""
    if pyllama.llama_mpi_init(pyllama.llama_mpi_params(n_threads=1)):
        return
    channel, params = current_job().channel, pyllama.llama_context_params(n_ctx=4096, n_threads=1, n_threads_batch=1)
    assert channel
    model = pyllama.llama_model_load_from_file(path, pyllama.llama_model_params(devices="MPI"))
    ctx = pyllama.llama_init_from_model(model, params)
    print("Loading:", dict(channel.link.traffic))
    for name, count in (("A token of a new shape", 1), ("A token", 1), ("512 tokens", 512)):
        channel.link.traffic.clear()
        pyllama.llama_decode(ctx, pyllama.llama_batch_get_one([100] * count))
        print(f"{name}:", dict(channel.link.traffic))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="in place of SmolLM2-1.7B in Q8_0; the docs are then left alone")
    parser.add_argument("--launcher", type=shlex.split, default="mpiexec -n 2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--traffic", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    path, rows = args.model or files.model("1.7B", "Q8_0"), []
    if args.traffic:
        print_traffic(path)
        return
    subprocess.run([*args.launcher, sys.executable, "-m", __spec__.name, "--model", path, "--traffic"], check=True)
    for test in TESTS:
        rounds = [(bench([], path, test), bench(args.launcher, path, test)) for _ in range(args.rounds)]
        for at, name in enumerate((f"{test}, tokens a second", f"{test}, peak MiB of a process")):
            pairs = [(one[at], two[at]) for one, two in rounds]
            medians = [f"{statistics.median(column):.1f}" for column in zip(*pairs, strict=True)]
            rows.append([name, *medians, f"{statistics.median(two / one for one, two in pairs):.2f}"])
    print(table := pages.table(HEADINGS, rows))
    if not args.model:
        pages.replace_section("scaling.md", "speed", f"{cpu_name()}, {args.rounds} rounds.\n\n{table}")


if __name__ == "__main__":
    main()
