"""Kernels keep within lower limits than this device has."""

import pytest

from pyllama.backends.gpu.driver import GroupTooLargeError
from pyllama.backends.gpu.language.kernel import Window
from pyllama.errors import ComputeError
from pyllama.ggml import GgmlType, ops
from pyllama.ggml.ops import expert_ops
from tests.gpu import small_cases
from tests.gpu.running import check_case
from tests.gpu.units import steps_of
from tests.support.op_cases import CASES

LIMIT = 6000


@pytest.fixture
def driver(device, monkeypatch):
    """It gets back its own features and kernels afterwards."""
    monkeypatch.setattr(device.library, "kernels", {})
    monkeypatch.setattr(device.library.driver, "features", device.library.driver.features)
    return device.library.driver


def large_operands(c):
    matrix, stack = c.matrix(GgmlType.Q8_0, 203, 64), c.matrix(GgmlType.Q8_0, 24, 64, count=7)
    results = [
        ops.get_rows(table, c.indices([202, 0, 80, 79], 203)) for table in (matrix, c.matrix(GgmlType.F16, 203, 24))
    ]
    for tokens in (1, 40):
        x, experts = c.activations(tokens, 64), c.indices(6 - c.rng.integers(0, 7, tokens), 7)
        results += [
            ops.matmul(x, matrix) + c.vector(203) + c.floats(tokens, 203),
            expert_ops.expert_matmul(x, stack, experts),
        ]
    return results


def test_operands_are_divided_among_launches_that_can_reach_only_so_far(device, driver):
    driver.features = driver.features._replace(max_binding=LIMIT)
    steps = steps_of(large_operands, driver.features)
    assert len(steps) > 3 * len(steps_of(large_operands))
    assert LIMIT / 2 < max(one.nbytes for step in steps for one in step.arguments if isinstance(one, Window)) <= LIMIT
    check_case(device, large_operands)


def limited(driver, monkeypatch, threads):
    """Gives the sizes of the groups that are built."""
    built, real = [], driver.build

    def build(routine):
        if routine.threads > threads:
            raise GroupTooLargeError(f"{routine.name} runs with at most {threads} threads")
        built.append(routine.threads)
        return real(routine)

    monkeypatch.setattr(driver, "build", build)
    return built


def several(c):
    return [
        *small_cases.products(c, GgmlType.Q4_1),
        *small_cases.attention(c, GgmlType.F16, 12),
        *CASES["mixture-sigmoid"](c),
    ]


def test_groups_shrink_to_a_kernels_own_limit(device, driver, monkeypatch):
    built = limited(driver, monkeypatch, 64)
    check_case(device, several)
    assert max(built) == driver.features.threads == 64


def test_a_kernel_that_cannot_have_the_smallest_groups_is_an_error(device, driver, monkeypatch):
    limited(driver, monkeypatch, 16)
    with pytest.raises(ComputeError, match="runs with at most 16 threads"):
        check_case(device, CASES["relu"])
