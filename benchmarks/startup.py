"""Time llama-cli to its first token and exit, in turns with a llama-cpp-python script, and give its peak memory."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyllama_tools

import pyllama
from benchmarks import files, pages

HEADINGS = ("Cold kernel cache", "Warm", "llama-cpp-python", "Ratio", "Peak memory beyond the file")
PROMPT = "Why is the sky blue?"
PEER_SCRIPT = f"import sys, llama_cpp; print(llama_cpp.Llama(sys.argv[1], verbose=False)({PROMPT!r}, max_tokens=1))"


# A child's peak memory starts from its parent's, so each command is started and timed by a small process.
LAUNCHER = """
import os, subprocess, sys, time
started, nothing = time.perf_counter(), subprocess.DEVNULL
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdin=nothing, stdout=nothing, stderr=nothing).pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)
sys.exit(bool(status))
"""


def run(command: list[str], **variables: str) -> tuple[float, float]:
    """Seconds, and peak resident megabytes with mapped pages included."""
    report = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command], env=os.environ | variables)
    seconds, megabytes = map(float, report.split())
    return seconds, megabytes


def measure(model: Path, peer_python: str, rounds: int, pause: float = 0.0) -> list[str]:
    """A cell for each of HEADINGS."""
    ours = [files.tool("llama-cli"), "-m", str(model), "-p", PROMPT, "-n", "1"]
    for package in (pyllama, pyllama_tools):  # as pip does for the peer, and for any install that is not editable
        compileall.compile_dir(Path(package.__path__[0]), quiet=1)
    peer = [peer_python, "-c", PEER_SCRIPT, str(model)]

    def rested(command: list[str], cache: str) -> tuple[float, float]:
        time.sleep(pause)
        return run(command, PYLLAMA_CACHE=cache)

    with tempfile.TemporaryDirectory() as cache:
        run(peer)  # brings the file into the system's cache
        cold, _ = rested(ours, cache)
        pairs = [(rested(ours, cache), rested(peer, cache)) for _ in range(rounds)]
    warm, peers = (statistics.median(both[side][0] for both in pairs) for side in (0, 1))
    ratio = statistics.median(mine[0] / theirs[0] for mine, theirs in pairs)
    beyond = max(mine[1] for mine, _ in pairs) - model.stat().st_size / 1e6
    return [f"{cold:.1f} s", f"{warm:.2f} s", f"{peers:.2f} s", f"{ratio:.2f}", f"{beyond:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--pause", type=float, default=0.0, help="seconds of rest before each run")
    args = parser.parse_args()
    print(pages.table(HEADINGS, [measure(args.model, args.peer_python, args.rounds, args.pause)], text_columns=0))


if __name__ == "__main__":
    main()
