import subprocess
import sys

import pytest

from tests.support.commands import ROOT

CASES = """
import pytest
from tests.support.engine import public_data

@pytest.fixture
def text():
    return public_data("text")

def test_data(): public_data("text")
def test_data_in_a_fixture(text): pass
def test_model(): pytest.skip("not applicable: it has no window")

@pytest.mark.skipif(True, reason="another system")
def test_platform(): pass

@pytest.mark.skipif(False, reason="another system")
def test_data_on_this_platform(): public_data("text")
"""


@pytest.mark.parametrize(("flags", "summary"), [("", "5 skipped"), ("--forbid-skips", "2 failed, 2 skipped, 1 error")])
def test_only_a_skip_for_missing_data_can_be_forbidden(tmp_path, monkeypatch, flags, summary):
    (tmp_path / "test_cases.py").write_text(CASES)
    monkeypatch.setenv("PYLLAMA_TEST_DATA", "")
    monkeypatch.setenv("PYTEST_ADDOPTS", flags)
    command = [sys.executable, "-m", "pytest", "-q", "--color=no", "-p", "tests.conftest", tmp_path]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()[-1].startswith(summary)
