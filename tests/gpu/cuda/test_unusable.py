"""A card that cannot be used gets one line from a tool, which then runs on the CPU."""

import os
import subprocess
import sys

import pytest

LLAMA_BENCH = """
import sys
from tests.gpu.cuda import emulation
emulation.install()
from pyllama.backends import devices
devices._gpu_vendors = set
from tools.entry import bench
sys.exit(bench())
"""


def warnings_of(path, flags, **variables):
    """llama-bench loads the model twice."""
    arguments = ["-m", f"{path},{path}", "-p", "0", "-n", "1", "-r", "1", "-o", "csv", *flags.split()]
    environment = os.environ | {f"EMULATED_{name.upper()}": str(value) for name, value in variables.items()}
    done = subprocess.run(
        [sys.executable, "-c", LLAMA_BENCH, *arguments], capture_output=True, text=True, env=environment
    )
    assert (done.returncode, done.stdout.count('"CPU"')) == (0, 2), done.stderr
    return [line for line in done.stderr.splitlines() if not line.startswith("Compiling")]


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"version": 12040}, "runs on the CPU (CUDA: NVIDIA's driver is for CUDA 12.4, and 13.0 is needed)"),
        ({"first_card": 3}, "runs on the CPU (CUDA: Emulated Pascal has compute capability 6.1"),
        ({"init_error": 803}, "runs on the CPU (CUDA: cuInit failed: emulated error 803)"),
        ({"first_card": 2, "refusal": 46}, "CUDA0 cannot be opened"),
    ],
    ids=["old driver", "old card", "failing driver", "busy card"],
)
def test_a_tool_says_once_why_it_runs_on_the_cpu(tiny_path, machine, reason):
    [line] = warnings_of(tiny_path, "-ngl auto", **machine)
    assert line.startswith("warning: ")
    assert reason in line


@pytest.mark.parametrize(
    ("flags", "machine"),
    [
        ("-ngl 0", {"version": 12040}),
        ("-dev none", {"first_card": 2, "refusal": 46}),
        ("-ngl auto", {"init_error": 100, "version": 12040}),
    ],
    ids=["no layers", "no devices", "no card"],
)
def test_nothing_is_said_where_there_is_no_card_or_the_cpu_was_asked_for(tiny_path, flags, machine):
    assert warnings_of(tiny_path, flags, **machine) == []
