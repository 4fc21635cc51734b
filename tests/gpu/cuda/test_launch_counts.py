"""A token's launches at full size. The null driver needs a process of its own."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from pathlib import Path
from benchmarks.host_time import MODELS, Host
print(Host(MODELS[sys.argv[1]], Path(sys.argv[2])).launches_per_layer())
"""


@pytest.mark.parametrize(("name", "most"), [("8B", 8), ("30B-A3B", 12)])
def test_a_layer_takes_few_launches(tmp_path, request, name, most):
    command = [sys.executable, "-c", SCRIPT, name, tmp_path]
    launches = float(subprocess.check_output(command, cwd=request.config.rootpath))
    assert 4 < launches <= most  # attention and three products cannot share one
