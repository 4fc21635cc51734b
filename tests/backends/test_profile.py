import numpy as np

from pyllama.backends.cpu import CpuBackend
from pyllama.backends.cpu.profile import Profile
from pyllama.ggml import GgmlType, ops
from tests.support.op_cases import CASES, Case


def profiled(build, runs):
    case = Case(CpuBackend(2))
    graph = case.graph(build)
    plain = case.backend.compile(graph).run(case.feeds)
    case.backend.profile = profile = Profile()
    program = case.backend.compile(graph)
    for _ in range(runs):
        np.testing.assert_equal(program.run(case.feeds), plain)
    return profile


def test_a_profile_counts_the_work_and_accounts_for_no_more_than_the_time():
    profile = profiled(lambda c: [ops.matmul(c.floats(3, 64), c.matrix(GgmlType.F16, 40, 64))], runs=2)
    [(name, cost)] = profile.costs().items()
    assert (name, cost.multiply_adds, cost.in_bytes) == ("Matmul F16 40x64", 2 * 3 * 40 * 64, False)
    assert cost.nbytes == 2 * (2 * 40 * 64 + 4 * 3 * 64 + 4 * 3 * 40)
    assert 0 < cost.seconds <= profile.native_seconds


def test_attention_counts_only_the_cells_that_are_seen():
    seen = 601 + (1 + 70 + 4 + 64 + 65) + sum(range(241, 291)) + 10
    cost = profiled(CASES["attention-grouped"], runs=1).costs()["Attention"]
    assert cost.multiply_adds == seen * 6 * 128
