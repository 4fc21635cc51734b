"""Runs op cases on a device, with no other backend to fall back on."""

import numpy as np

from pyllama.backends.gpu.backend import GpuBackend
from tests.support.op_cases import Case, assert_as_reference

GUARD, PATTERN = 256, 0xFF  # as floats, the pattern is NaN


def check_case(device, build):
    case = Case(GpuBackend(device.library, GUARD))
    program = case.backend.compile(case.graph(build))
    arena = case.backend.arena.of_at_least(program.layout.nbytes)
    arena.write(0, np.full(program.layout.nbytes, PATTERN, np.uint8))
    results = program.run(case.feeds)
    after = arena.read(0, program.layout.nbytes)
    for tensor, offset in program.layout.offsets.items():
        assert (after[offset + program.nbytes_of(tensor) :][:GUARD] == PATTERN).all(), f"a write went past {tensor}"
    assert_as_reference(build, results, [tensor.storage.read() for tensor in case.state])
