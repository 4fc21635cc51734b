"""Oclgrind interprets kernels, and reports races, reads and writes out of bounds, and barriers that diverge."""

import re
import subprocess
import sys

import pytest

from tests.gpu.small_cases import CASES
from tests.gpu.units import steps_of, uncalled


def under_oclgrind(*arguments):
    limits = ["--local-mem-size", "32768", "--max-wgsize", "256"]  # the least that a device may have
    command = ["oclgrind", "--data-races", "--uniform-writes", "--max-errors", "5", *limits, sys.executable]
    done = subprocess.run([*command, "-m", "tests.gpu.small_cases", *arguments], capture_output=True, text=True)
    assert done.stdout == "Oclgrind Simulator\n", done.stderr
    return done


def test_the_small_cases_call_every_kernel_that_needs_no_tensor_cores():
    assert uncalled([step for build in CASES.values() for step in steps_of(build)]) == {"attend_flash"}


@pytest.mark.parametrize("name", CASES)
def test_oclgrind_finds_nothing(name):
    done = under_oclgrind(name)
    found = re.sub(r"(?m)^\d+ warnings? generated\.\n", "", done.stderr)  # its compiler ignores -w
    assert (done.returncode, found) == (0, "")


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch, tmp_path):
    """Here, because pyopencl leaves caching to PoCL."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "file"))
    assert under_oclgrind("causal_conv").returncode == 0


def test_oclgrind_would_find_a_missing_barrier():
    assert "data race" in under_oclgrind("rowwise", "barrier").stderr
