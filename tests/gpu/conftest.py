import os

import pytest

from pyllama.backends.devices import named_device


@pytest.fixture(scope="session")
def device():
    return named_device(os.environ["PYLLAMA_TEST_DEVICES"])
