import re
import subprocess
import sys

import pytest

from pyllama.backends.cuda.renderer import CudaRenderer, features_of
from pyllama.backends.gpu import source_cache
from pyllama.backends.gpu.language import Buffer, item, kernel
from pyllama.backends.gpu.language.kernel import trace
from pyllama.backends.gpu.source_cache import cached_routine, source_of
from tests.gpu.units import steps_of
from tests.support.op_cases import CASES

HOPPER = features_of(90)
UNITS = [*dict.fromkeys(step.unit for step in steps_of(CASES["normed_matmul"], HOPPER))][:4]


@pytest.fixture(autouse=True)
def traced(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))
    units = []
    monkeypatch.setattr(source_cache, "trace", lambda unit, features: units.append(unit) or trace(unit, features))
    return units


def described(routine):
    """Without the comments, one of which names the function that traced it."""
    parameters = [(one.name, getattr(one, "type", None)) for one in routine.parameters]
    return routine.name, routine.threads, parameters, re.sub("//.*", "", source_of(routine, CudaRenderer))


def test_each_kernel_is_traced_once_for_each_kind_of_device_and_comes_back_the_same(traced):
    for features in (HOPPER, features_of(80), HOPPER):
        for unit in UNITS:
            assert described(cached_routine(unit, features, CudaRenderer)) == described(trace(unit, features))
    assert traced == 2 * UNITS


def test_another_process_finds_the_same_kernels(traced):
    script = f"from {__name__} import *\nfor unit in UNITS: cached_routine(unit, HOPPER, CudaRenderer)"
    subprocess.run([sys.executable, "-c", script], check=True)
    for unit in UNITS:
        cached_routine(unit, HOPPER, CudaRenderer)
    assert not traced


def test_a_kernel_is_traced_again_when_the_code_has_changed(traced, monkeypatch):
    cached_routine(UNITS[0], HOPPER, CudaRenderer)
    monkeypatch.setattr(source_cache, "_code_digest", lambda renderer: "other")
    cached_routine(UNITS[0], HOPPER, CudaRenderer)
    assert len(traced) == 2


def test_a_kernel_from_elsewhere_is_not_kept():
    def source_that_writes(value):
        @kernel
        def fill(out: Buffer):
            out.ints[item()] = value

        return source_of(cached_routine(fill.in_groups(1, 64, out=0).unit, HOPPER, CudaRenderer), CudaRenderer)

    assert source_that_writes(1) != source_that_writes(2)
