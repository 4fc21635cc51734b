import numpy as np
import pytest

from pyllama.backends.cpu import CpuBackend
from pyllama.backends.cpu.isa import host_isas
from pyllama.backends.cpu.panels import PanelBuffer
from pyllama.ggml import GgmlType, constant
from tests.support.op_cases import CASES, Case, assert_as_reference, random_rows

GUARD, PATTERN = 256, 0xFF  # as floats, the pattern is NaN


def run_on_cpu(name, **options):
    case = Case(CpuBackend(2, guard=GUARD, **options))
    program = case.backend.compile(case.graph(CASES[name]))
    program.arena[:] = PATTERN
    results = program.run(case.feeds)
    for tensor, offset in program.offsets.items():
        assert (program.arena[offset + tensor.nbytes :][:GUARD] == PATTERN).all(), f"a write went past {tensor}"
    return results, [tensor.storage.read() for tensor in case.state]


@pytest.mark.parametrize("isa", [isa.name for isa in host_isas()])
@pytest.mark.parametrize("name", CASES)
def test_cpu_agrees_with_the_reference(name, isa):
    assert_as_reference(CASES[name], *run_on_cpu(name, isa=isa))


ON_WEIGHTS = [name for name in CASES if name.startswith(("matmul-", "get_rows", "expert_matmul"))]
# Reading the file's rows depends on the instruction set only through the sizes and places of a block's items.
ODD_LAYOUTS = [name for name in ON_WEIGHTS if name.endswith(("F16", "F32", "Q8_0", "Q5_0", "MXFP4", "Q6_K", "IQ4_XS"))]


@pytest.mark.parametrize(
    ("name", "isa"),
    [(name, isa.name) for at, isa in enumerate(host_isas()) for name in (ODD_LAYOUTS if at else ON_WEIGHTS)],
)
def test_repacking_changes_no_bit(name, isa):
    from_panels, from_file = (run_on_cpu(name, isa=isa, repack=repack)[0] for repack in (True, False))
    for a, b in zip(from_panels, from_file, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("type", [GgmlType.Q4_0, GgmlType.Q4_K, GgmlType.Q6_K])
def test_a_repacked_matrix_reads_back_as_the_file_had_it(type):
    data = random_rows(np.random.default_rng(0), type, 37, 512)
    matrix = constant(data.copy(), type)
    [loaded] = CpuBackend(1).load([matrix], {matrix})
    assert isinstance(loaded.storage, PanelBuffer)
    assert loaded.storage.read().tobytes() == data.tobytes()
    assert loaded.storage.read(1000, 9001).tobytes() == data.tobytes()[1000:9001]
