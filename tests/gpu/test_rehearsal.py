"""`python -m benchmarks.gpu` from start to end, with one tiny model and a few checks, and its sweep."""

import json
import math
import shlex
import subprocess
import sys

import pytest

from benchmarks.gpu import child, options, sweep
from benchmarks.gpu.processes import Finished
from pyllama.backends.gpu import matmul
from pyllama.backends.gpu.tuning import TUNING_VALUES, Tuning
from pyllama.ggml import GgmlType
from tests.gpu.small_cases import CUDA_CASES

# Other builds' programs, with the fields that llama.cpp's print.
OTHER = """
import json, sys
value = lambda flag, usual=None: sys.argv[sys.argv.index(flag) + 1] if flag in sys.argv else usual
for count in value("-npl").split(",") if "-npp" in sys.argv else ():
    print(json.dumps({"pp": int(value("-npp")), "tg": int(value("-ntg")), "pl": int(count), "speed_tg": 50.0}))
for prompt, generated in ((int(value("-p")), 0), (0, int(value("-n")))) if "-p" in sys.argv else ():
    print(json.dumps({"n_prompt": prompt, "n_gen": generated, "n_depth": int(value("-d", 0)), "samples_ts": [50.0]}))
"""


@pytest.fixture
def flags(device, request, tmp_path):
    own = ["--tiny", "--device", device.name, "--out", str(tmp_path / "out"), "--folder", str(tmp_path)]
    return own + ["--emulate-cuda"] * request.config.getoption("--emulate-cuda")


def test_the_command_runs_to_its_table(flags, tmp_path):
    other = shlex.join([sys.executable, "-S", "-c", OTHER])
    flags += ["--models", "30B-A3B", "-k", "rope-halves or counted_and_given_back", "--seconds", "30000"]
    flags += ["--other", other, "--other-batched", other, "--rounds", "1", "--sweep", "attention max_splits=1"]
    flags += ["--only", ",".join(stage for stage in options.STAGES if stage != "sanitizer")]
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith((tmp_path / "out" / "summary.md").read_text())
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["failures"] == results["skipped"] == []
    details = {check["what"]: check["detail"] for check in results["checks"] if check["state"] == "ok"}
    assert details.pop("logits of 30B-A3B Q4_K_M")
    assert details == {"op cases": "1 passed", "backend": "1 passed", "sweep": "2 of 2 right"}
    tests = ["pp12", "tg2", "pp12 @ d70", "tg2 @ d70", "tg2 x2 @ d2", "tg2 x9 @ d2"]
    tests += [f"{test} {baseline}" for baseline in ("--cpu-moe", "-ngl 0") for test in tests[:2]]
    ours, theirs = ([one for one in results["speeds"] if one["engine"] == name] for name in ("pyllama", "other"))
    assert [one["test"] for one in ours] == [one["test"] for one in theirs] == tests
    assert [(one["record"]["backends"] == "CPU", one["record"]["n_cpu_moe"]) for one in ours[5::2]] == [
        *((False, 0), (False, 2), (True, 0))
    ]
    assert [profile.split(", ")[1] for profile in results["profiles"]] == tests[:6]


def test_the_sanitizers_child_starts_where_it_is_told(flags):
    command = child.command(options.parse(flags), "small_cases", 600, len(CUDA_CASES) - 2)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert (done.returncode, Finished(done.stdout).records) == (0, [{}, {}]), done.stderr


FEW, EXPERTS = (sweep.Matmul(GgmlType.Q4_0, (*count, 40, 512), True, 7, len(count) * 2) for count in ((), (8,)))
SETTINGS = [
    (FEW._replace(tokens=18), Tuning(max_untiled=20, tokens_together=3)),
    (FEW._replace(tokens=1), Tuning(slices=2, unroll=2)),
    (FEW._replace(shape=(400, 512), tokens=1), Tuning(matvec_groups=1, prefetched_kib=0, rounding_team=8)),
    (FEW._replace(type=GgmlType.F16, tokens=1), Tuning(unroll=1)),
    (EXPERTS._replace(tokens=9), Tuning(min_tiled_run=1)),
    (sweep.Attention(8, 1, 36, 1, 200), Tuning(attention_rows=4, groups_per_unit=1)),
    (sweep.Attention(2, 2, 32, 17, 200), Tuning(attention_rows=16, max_splits=3)),
    (sweep.Norm(640, 3), Tuning(norm_team=64)),
]


def test_every_parameter_has_a_case():
    changed = {word.partition("=")[0] for _, tuning in SETTINGS for word in sweep.setting_name(tuning).split()}
    assert changed == set(Tuning._fields) == set(TUNING_VALUES)


@pytest.mark.parametrize(("work", "tuning"), SETTINGS, ids=[sweep.setting_name(tuning) for _, tuning in SETTINGS])
def test_a_setting_changes_the_steps_and_not_the_result(device, work, tuning):
    sweeper = sweep.Sweeper(device, 30_000, {"read_bytes": 1e9})
    usual, changed = (sweeper.measure(work, one) for one in (Tuning(), tuning))
    assert min(usual["seconds"], changed["seconds"]) > 0
    assert max(usual["error"], changed["error"]) < 1e-4


def test_a_setting_that_changes_nothing_is_not_timed_again(device):
    sweeper = sweep.Sweeper(device, 1, {"read_bytes": 1e9})
    activations, weights, results = 7 * 512 // 32 * 48, 2 * 40 * 512 // 32 * 18, 4 * 7 * 40
    assert math.isclose(sweeper.measure(FEW, Tuning())["floor"], (activations + weights + results) / 1e9)
    assert sweeper.measure(FEW, Tuning(max_splits=2)) == {"same_as": "default"}


def test_a_setting_that_leaves_rows_unwritten_is_reported_and_not_timed(device, monkeypatch):
    monkeypatch.setattr(matmul, "ceil_div", lambda count, size: max(count // size, 1))  # a group too few
    work = FEW._replace(type=GgmlType.F16, shape=(101, 512), tokens=1)
    record = sweep.Sweeper(device, 1, {}).measure(work, Tuning(unroll=1))
    assert record == {"failure": "wrong result, off by nan of the largest"}
