import gc
import os
import sys
import time

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, is_hypothesis_test, settings
from hypothesis.internal.conjecture import providers

from pyllama.common.hub.locate import HubOptions, hub_model
from pyllama.files import cache_folder
from pyllama.ggml import GgmlType
from tests.support import architectures, digests, engine
from tests.support.probes import SMOL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile(
    "fuzz", derandomize=False, deadline=None, database=None, print_blob=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["PYLLAMA_NO_GPU"] = "1"  # many tests compare bits, which only the CPU promises
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers, which take a core each

FUZZ_SECONDS = float(os.environ.get("PYLLAMA_FUZZ_SECONDS", "90"))
FUZZ_MEMORY = 4 << 30


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that skips for want of data or a tool")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test may still skip by a `skipif` mark, which is for platforms, or with a reason of "not applicable: ..."."""
    report = yield
    if report.skipped and item.config.getoption("--forbid-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        is_marked = any(mark.kwargs.get("reason") == reason for mark in item.iter_markers("skipif"))
        if not is_marked and not reason.startswith("not applicable: "):
            report.outcome, report.longrepr = "failed", f"--forbid-skips: {reason}"
    return report


def pytest_assertrepr_compare(op, left, right):
    if op == "==" and (lines := list(digests.differences(left, right))):
        return lines
    return None


def is_fuzzing(config):
    """`--hypothesis-profile fuzz` runs only the property tests, each over and over on new inputs, in capped memory."""
    return config.getoption("--hypothesis-profile") == "fuzz"


def pytest_configure(config):
    # Hypothesis also draws constants from the modules imported so far, and those depend on which tests a worker got.
    if not is_fuzzing(config):
        pytest.MonkeyPatch().setattr(providers, "is_local_module_file", lambda path: False)


def pytest_collection_modifyitems(config, items):
    if not is_fuzzing(config):
        return
    # A test that defines its property inside itself says so with the marker.
    items[:] = [item for item in items if is_hypothesis_test(item.obj) or item.get_closest_marker("hypothesis")]
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (FUZZ_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the thousands of tests
    gc.set_threshold(50_000)  # graphs and kernels are made of many small objects


def pytest_runtest_call(item):
    if is_fuzzing(item.config):
        end = time.process_time() + FUZZ_SECONDS
        while time.process_time() < end:
            item.runtest()


@pytest.fixture(scope="session")
def from_hub():
    def get(name):
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "tests.lock"):  # so that parallel workers convert a model once
            return hub_model(name, HubOptions())

    return get


@pytest.fixture(scope="session")
def case_file(tmp_path_factory):
    """Gives an architecture's small model, which is written once for all workers and must not be changed."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cases"
    folder.mkdir(exist_ok=True)

    def get(name, recipe="F32"):
        with FileLock(folder / f"{name}.lock"):
            path = folder / f"{name}-{recipe}.gguf"
            return path if path.exists() else architectures.gguf(folder, name, recipe)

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
