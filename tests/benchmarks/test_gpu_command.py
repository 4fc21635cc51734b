"""The parts of `python -m benchmarks.gpu` that need no device. tests/gpu/test_rehearsal.py runs the whole."""

import argparse
import json
import os
import subprocess
import sys
import textwrap

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import checks, child, options, speeds, sweep
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.processes import NO_TIME, ROOT, Finished, Processes
from benchmarks.gpu.results import Results
from benchmarks.gpu.run import Run
from pyllama.backends.gpu.tuning import TUNING_VALUES, Tuning
from tests.gpu.small_cases import CUDA_CASES
from tests.support.fuzzing import accepts, refusable


def python(source):
    return [sys.executable, "-S", "-c", textwrap.dedent(source)]


@pytest.fixture
def processes(tmp_path):
    return Processes(500, tmp_path / "log.txt")


@pytest.fixture
def run(tmp_path):
    """With an 8 GiB card, and empty files for the models."""
    own = Run(options.parse(["--out", str(tmp_path), "--folder", str(tmp_path)]))
    own.results.device = {"name": "CUDA0", "description": "a card", "free": 8 << 30}
    for model in own.args.models:
        model.path(tmp_path).touch()
    return own


def test_a_child_that_hangs_is_killed_with_its_own_children_and_its_output_is_kept(processes, tmp_path):
    source = """
    import subprocess, sys, time
    print('{"pid": %d}' % subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)
    """
    done = processes.run("sleeping", python(source), 3)
    assert (done.failure, done.is_cut_short) == ("hung, or took over 3 s", False)
    [record] = done.records
    left = [one for one in psutil.process_iter() if one.pid == record["pid"]]
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs(left, timeout=0.5)[1])
    assert done.stdout in (tmp_path / "log.txt").read_text()


def test_nothing_starts_once_the_budget_is_spent(processes, tmp_path):
    processes.stop()
    done = processes.run("late", python(f"open({str(tmp_path / 'ran')!r}, 'w')"), 10)
    assert (done.failure, done.is_cut_short, (tmp_path / "ran").exists()) == (NO_TIME, True, False)


def test_items_go_on_past_a_crash_an_error_and_a_hang(processes):
    source = """
    import faulthandler, os, sys, time
    for at in range(int(sys.argv[1]), 5):
        if at == 1: os.abort()
        if at == 2: raise ValueError("no such thing")
        if at == 3: faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(600)
        print('{"at": %d}' % at)
    """
    records = [one for _, own in processes.run_items("items", python(source), 5, 400) for one in own]
    said = [str(record.get("failure", record)).split(":")[0] for record in records]
    assert said == ["{'at'", "crashed", "ValueError", "hung", "{'at'"]
    assert (records[0], records[4]) == ({"at": 0}, {"at": 4})


def test_checks_go_on_past_a_failure_a_crash_and_a_hang(tmp_path):
    """The device does not exist, so it counts as broken after the failure."""
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--devices')\n")
    source = """
    import os, time
    def test_fails():
        os.environ["SPOILT"] = "1"
        assert 1 == 2
    def test_has_a_new_process(): assert "SPOILT" not in os.environ
    def test_crashes(): os.abort()
    def test_hangs(): time.sleep(600)
    def test_last(): pass
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
    flags = f"-n 1 -p benchmarks.gpu.pytest_plugin --devices=None0 --check-seconds=3 --outcomes={tmp_path / 'found'}"
    command = [sys.executable, "-m", "pytest", *flags.split(), tmp_path]
    subprocess.run(command, cwd=ROOT, capture_output=True, env=os.environ | {"PYTEST_ADDOPTS": ""})
    outcomes = checks.read_outcomes(tmp_path / "found").values()
    assert [one.get("reason", one["outcome"]) for one in outcomes] == [
        *("assert 1 == 2", "passed", "crashed or hung", "crashed or hung", "passed")
    ]


def test_checks_that_never_ended_are_no_success(run):
    names = [f"tests/gpu/test_op_cases.py::test[{at}]" for at in range(3)]
    lines = [json.dumps({"collected": names}), json.dumps({"name": names[0], "outcome": "passed"}), '{"name": "cut']
    (run.args.out / checks.OUTCOMES).write_text("\n".join(lines))
    checks.report_suites(run)
    assert run.results.checks == [{"what": "op cases", "state": "failed", "detail": "1 passed, 2 not run"}]
    assert run.results.has_failed


@pytest.mark.parametrize(
    ("summary", "state", "found"),
    [
        ("========= ERROR SUMMARY: 0 errors", "ok", "0 reports"),
        ("========= ERROR SUMMARY: 3 errors", "failed", "3 reports"),
        ("========= RACECHECK SUMMARY: 2 hazards displayed (1 error, 1 warning)", "failed", "2 reports"),
        ("", "failed", "no summary"),
    ],
)
def test_a_sanitizer_must_say_that_it_found_nothing(run, summary, state, found):
    run.args.sanitizer = python(f"print('{{}}\\n' * {len(CUDA_CASES)}, {summary!r}, sep='')")
    checks.sanitize(run, "memcheck")
    [check] = run.results.checks
    assert (check["state"], check["detail"]) == (state, f"{len(CUDA_CASES)} of {len(CUDA_CASES)} cases passed; {found}")


def test_what_does_not_fit_the_card_is_skipped_and_said(run, monkeypatch):
    started = []
    monkeypatch.setattr(speeds, "_ours", lambda run, job, profiles: started.append(job.title(job.tests[-1:])))
    for stage, name in (("speed", "7B"), ("depth", "7B"), ("speed", "30B-A3B"), ("baselines", "30B-A3B")):
        for job in speeds.jobs_of(stage, MODELS[name], run.args.sizes):
            speeds.measure(run, job)
    assert started == ["7B Q4_0 tg128", "30B-A3B Q4_K_M tg128 --cpu-moe", "30B-A3B Q4_K_M tg128 -ngl 0"]
    assert run.results.summary().endswith(
        "too little memory: 7B Q4_0 pp512 @ d16384, tg128 @ d16384; 30B-A3B Q4_K_M pp512, tg128"
    )
    assert not run.results.has_failed


def test_a_profile_that_crashes_costs_no_measurement(run, monkeypatch):
    source = """
    import json, os, sys
    for prompt, generated in ((512, 0), (0, 128)):
        print(json.dumps({"n_prompt": prompt, "n_gen": generated, "n_depth": 0, "samples_ts": [1, 5, 6]}))
        if "--profile" in sys.argv: os.abort()
    """
    monkeypatch.setattr(child, "command", lambda args, task, *flags: [*python(source), *flags])
    speeds.measure(run, *speeds.jobs_of("speed", MODELS["7B"], run.args.sizes))
    assert {one["test"]: one["speed"] for one in run.results.speeds} == {"pp512": 5, "tg128": 5}
    assert [one["what"] for one in run.results.failures] == ["the profile of 7B Q4_0 pp512"]


@pytest.mark.parametrize(("error", "state"), [("0.02", "ok"), ("1.1", "failed"), ("NaN", "failed")])
def test_logits_that_are_far_from_the_cpus_fail(run, monkeypatch, error, state):
    monkeypatch.setattr(child, "command", lambda *_: python(f"print('{{\"error\": {error}}}')"))
    checks.compare_logits(run, MODELS["1B"])
    assert [check["state"] for check in run.results.checks] == [state]


def test_every_stage_has_a_turn_before_any_is_repeated(run):
    run.args.other, run.args.rounds = ["llama-bench"], 2
    jobs = [step.args[1] for step in command._in_turn(run) if step.func is speeds.measure]
    assert [job.title(job.tests[-1:]) for job in jobs[3:9]] == [
        *("1B F16 tg128", "8B Q4_K_M tg128 @ d16384", "8B Q4_K_M tg128 x32 @ d128", "30B-A3B Q4_K_M tg128 --cpu-moe"),
        *("7B Q4_0 tg128 -ngl 0", "7B Q4_0 tg128 @ d16384"),
    ]
    assert len(set(map(repr, jobs))) == len(jobs) == 4 * 5 + 1


def test_a_ratio_pairs_rounds_and_takes_the_other_builds_fastest_way():
    turns = [
        ("pyllama", 0, 10),
        ("other", 0, 4),
        ("other", 0, 5),
        ("pyllama", 1, 30),
        ("other", 1, 10),
        ("pyllama", 2, 99),
    ]
    fields = [dict(zip(("engine", "round", "speed"), turn, strict=True), model="7B", test="tg128") for turn in turns]
    row = Results(speeds=fields).summary().splitlines()[-1]
    assert row.replace("|", "").split() == ["7B", "tg128", "30.0", "7.5", "2.50"]


def test_a_sweep_has_each_shape_once_and_the_default_first():
    found = sweep.trials([sweep.parse_sweep("matmul slices=2,0 unroll=0,8")], [MODELS["7B"]] * 2, 0)
    assert [str(work) for work, _ in found[::4]] == [
        *("matmul Q6_K 32000x4096, tokens=1", "matmul Q4_0 4096x4096, tokens=1"),
        *("matmul Q4_0 4096x11008, tokens=1", "gated Q4_0 11008x4096, tokens=1"),
    ]
    names = [sweep.setting_name(tuning) for _, tuning in found]
    assert names == ["default", "slices=2", "slices=2 unroll=8", "unroll=8"] * 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sweep", "matmul slices=3"], "slices takes numbers in (0, 1, 2, 4, 8)"),
        (["--sweep", "matmul depth=3"], "'depth' is repeated, or is not one of tokens"),
        (["--only", "sped"], "'sped' is not one of checks"),
        (["--other", "no-such-program -fa 1"], "does not begin with a program"),
        (["--seconds", "0"], "from 1 up"),
    ],
)
def test_bad_flags_are_refused_before_any_time_is_spent(capsys, flags, cause):
    with pytest.raises(SystemExit):
        options.parse(flags)
    assert cause in capsys.readouterr().err


NUMBERS = st.lists(st.sampled_from([*"1244440", "٤", "²", "-4", "", "9999"]), min_size=1, max_size=2)
SETTINGS = st.dictionaries(st.sampled_from(["tokens", *Tuning._fields]), NUMBERS, min_size=1, max_size=2)


@accepts(0.1)
@given(st.sampled_from(["matmul", "norm"]), SETTINGS, st.just("") | st.text(" =,-4", max_size=2))
def test_any_sweep_is_refused_or_is_within_what_the_kernels_take(work, asked, end):
    words = [f"{name}={','.join(numbers)}" for name, numbers in asked.items()]
    with refusable(argparse.ArgumentTypeError):
        _, values = sweep.parse_sweep(" ".join([work, *words]) + end)
        assert all(one in TUNING_VALUES.get(name, range(1, 8193)) for name, own in values.items() for one in own)
        assert end or values == {name: list(dict.fromkeys(map(int, numbers))) for name, numbers in asked.items()}


@given(st.text('{}":1\n a'))
def test_any_output_gives_records(text):
    *others, last = Finished(text + '\n{"last": 1}').records
    assert last == {"last": 1}
    assert all(isinstance(record, dict) for record in others)
