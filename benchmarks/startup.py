"""Time llama-cli to its first token and exit, in turns with a llama-cpp-python script, and give its peak memory."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPT = "Why is the sky blue?"
PEER_SCRIPT = f"import sys, llama_cpp; print(llama_cpp.Llama(sys.argv[1], verbose=False)({PROMPT!r}, max_tokens=1))"


def run(command: list[str], **variables: str) -> tuple[float, float]:
    """Seconds, and peak resident megabytes with mapped pages included."""
    started = time.perf_counter()
    nothing = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing, env=os.environ | variables)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--pause", type=float, default=0.0, help="seconds of rest before each run")
    args = parser.parse_args()
    ours = [str(Path(sys.executable).with_name("llama-cli")), "-m", args.model, "-p", PROMPT, "-n", "1"]
    peer = [args.peer_python, "-c", PEER_SCRIPT, args.model]

    def rested(command: list[str], cache: str) -> tuple[float, float]:
        time.sleep(args.pause)
        return run(command, PYLLAMA_CACHE=cache)

    with tempfile.TemporaryDirectory() as cache:
        run(peer)  # brings the file into the system's cache
        cold, _ = rested(ours, cache)
        rounds = [(rested(ours, cache), rested(peer, cache)) for _ in range(args.rounds)]
    warm, peers = (statistics.median(both[side][0] for both in rounds) for side in (0, 1))
    ratio = statistics.median(mine[0] / theirs[0] for mine, theirs in rounds)
    peak, file = max(mine[1] for mine, _ in rounds), os.path.getsize(args.model) / 1e6
    print(f"cold {cold:.1f} s; warm {warm:.3f} s; llama-cpp-python {peers:.3f} s; ratio {ratio:.2f}")
    print(f"peak memory {peak:.0f} MB: the file's {file:.0f} MB and {peak - file:.0f} MB more")


if __name__ == "__main__":
    main()
