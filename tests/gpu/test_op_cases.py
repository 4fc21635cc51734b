import pytest

from tests.gpu.running import check_case
from tests.support.op_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_the_device_agrees_with_the_reference(name, device):
    check_case(device, CASES[name])
