"""The emulation notices the faults that a real card would hide, or show only now and then."""

import re

import numpy as np
import pytest

from pyllama.backends.cuda.renderer import CudaRenderer
from pyllama.backends.devices import named_device
from pyllama.backends.gpu.driver import Launch
from pyllama.backends.gpu.language import Buffer, barrier, copy_async, kernel, shared, thread, wait_for_copies
from pyllama.backends.gpu.language.kernel import trace
from pyllama.errors import ComputeError

THREADS = 64
DATA = np.arange(4 * THREADS, dtype=np.uint32).reshape(THREADS, 4)
WAIT = r'asm volatile\("griddepcontrol.wait.*'


@kernel
def reverse(data: Buffer, out: Buffer):
    stage = shared("stage", 16 * THREADS)
    copy_async(stage, thread(), data, thread())
    wait_for_copies()
    barrier()
    out.quads[thread()] = stage.quads[THREADS - 1 - thread()]


@pytest.fixture
def run_edited(monkeypatch):
    """Runs the kernel twice on the Hopper card, with a pattern of its source replaced."""

    def run(pattern, replacement):
        source = CudaRenderer.source
        monkeypatch.setattr(CudaRenderer, "source", lambda self: re.sub(pattern, replacement, source(self)))
        driver, result = named_device("CUDA0").library.driver, np.empty_like(DATA)
        with driver.session():
            data, out = driver.allocate(DATA.nbytes), driver.allocate(DATA.nbytes)
            step = reverse.in_groups(1, THREADS, data=data, out=out)
            driver.upload(data, DATA)
            driver.plan([Launch(driver.build(trace(step.unit, driver.features)), 1, step.arguments)] * 2)()
            driver.download(result, out)
        return result

    return run


def test_the_sound_kernel_is_right(run_edited):
    assert np.array_equal(run_edited("^$", ""), DATA[::-1])


def test_a_copy_does_not_land_before_its_wait(run_edited):
    assert (run_edited(r'asm volatile\("cp.async.wait_all.*', "") == 0xFFFFFFFF).all()


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        (WAIT, "", "before the wait for the kernel before"),
        (rf"({WAIT})(\n.*)", r"\2\n\1", "before the wait for the kernel before"),
        (rf"({WAIT})", r"if (thread_id == 9) return;\n\1", "part ways"),
        (rf"({WAIT})", r"return;\n\1", "a thread does not wait for the kernel before"),
        ("__syncthreads", "if (thread_id >= 32) __syncthreads", "threads part ways at a barrier"),
        ("63 - thread_id", "64 - thread_id", "out of bounds"),
        (r"\*\)out\)", "*)(out + 4))", "misaligned"),
    ],
    ids=["no wait", "late wait", "one leaves", "all leave", "barrier", "past shared memory", "alignment"],
)
def test_a_faulty_kernel_fails_its_launch(run_edited, capfd, pattern, replacement, reason):
    with pytest.raises(ComputeError, match="CUDA0: cuStreamSynchronize failed"):
        run_edited(pattern, replacement)
    assert re.match(rf"reverse, in group 0, thread \d+: .*{reason}", capfd.readouterr().err)
