import os

import pytest
from filelock import FileLock
from hypothesis import settings

from pyllama.common.locate import HubOptions, hub_model
from pyllama.files import cache_folder
from pyllama.ggml import GgmlType
from tests.support import engine
from tests.support.probes import SMOL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["PYLLAMA_NO_GPU"] = "1"  # many tests compare bits, which only the CPU promises


@pytest.fixture(scope="session")
def from_hub():
    def get(name):
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "tests.lock"):  # so that parallel workers convert a model once
            return hub_model(name, HubOptions())

    return get


@pytest.fixture(scope="session")
def smol_path(from_hub):
    return from_hub(SMOL)


@pytest.fixture(scope="session")
def smol(smol_path):
    return engine.load(smol_path)


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return engine.tiny_gguf(tmp_path_factory.mktemp("tiny"), type=GgmlType.Q8_0)


@pytest.fixture(scope="session")
def tiny_model(tiny_path):
    return engine.load(tiny_path)
