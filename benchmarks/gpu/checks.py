"""The stages that ask whether a device's results are right."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from benchmarks.gpu import child, sweep
from benchmarks.gpu.models import RandomModel
from benchmarks.gpu.processes import NO_TIME, ROOT, Finished
from benchmarks.gpu.results import Record
from benchmarks.gpu.run import Run
from pyllama.backends.cpu.host import usable_threads

# The test files that need no download, in the order of their worth.
SUITES = {
    "tests/gpu/test_op_cases.py": "op cases",
    "tests/gpu/test_backend.py": "backend",
    "tests/gpu/test_architectures.py": "small models",
    "tests/gpu/test_projectors.py": "projectors",
}
SANITIZERS = ("memcheck", "racecheck")
OUTCOMES = "checks.jsonl"

_WORKER_BYTES = 2 << 30  # of the device's memory, most of it for a context
_NO_TESTS = 5  # pytest's exit status
# Backends round activations to different 8-bit levels, which moves logits by about 0.01, or by 0.1 where it also sends
# tokens to other experts. Nonsense is off by 1 or more.
_MAX_LOGITS_ERROR, _MAX_ERROR_WITH_EXPERTS = 0.1, 0.5
_SANITIZER_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) .*", re.MULTILINE)


def read_outcomes(path: Path) -> dict[str, Record]:
    """By test, in the order of collection. A test's first failure stands, and one that never ended is "not run"."""
    outcomes: dict[str, Record] = {}
    for record in Finished(path.read_text(encoding="utf-8")).records:
        for name in record.get("collected", ()):
            outcomes.setdefault(name, {"outcome": "not run"})
        if "name" in record and outcomes.get(record["name"], {}).get("outcome") != "failed":
            outcomes[record["name"]] = record
    return outcomes


def run_suites(run: Run, *, alone: bool) -> None:
    """Either the tests that can share the device with other processes, or the few that cannot."""
    args, device = run.args, run.results.device
    workers = 1 if alone else max(min(usable_threads(), device["free"] // _WORKER_BYTES), 1)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--rootdir={ROOT}"]
    command += ["-p", "benchmarks.gpu.pytest_plugin", f"--outcomes={args.out.absolute() / OUTCOMES}"]
    command += [f"--check-seconds={child.ITEM_SECONDS * run.processes.scale}", f"--devices={device['name']}"]
    command += ["-n", workers, "--max-worker-restart=10000", "--maxschedchunk=2", "--continue-on-collection-errors"]
    command += ["-k", args.checks, "-m", "alone" if alone else "not alone", *["--emulate-cuda"] * args.emulate_cuda]
    what, before = "the checks that run alone" if alone else "the checks", (args.out / OUTCOMES).stat().st_size
    done = run.processes.run(what, [*command, *(ROOT / path for path in SUITES)], 30 if alone else 200)
    if done.failure and (args.out / OUTCOMES).stat().st_size == before and done.failure != f"exit status {_NO_TESTS}":
        run.results.miss(what, done)


def report_suites(run: Run) -> None:
    outcomes = read_outcomes(run.args.out / OUTCOMES)
    for path, what in SUITES.items():
        own = {name: record for name, record in outcomes.items() if name.startswith(path)}
        if counts := Counter(record["outcome"] for record in own.values()):
            state = "failed" if counts["failed"] or counts["not run"] else "ok"
            run.results.check(what, state, ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for name, record in own.items():
            if record["outcome"] == "failed":
                run.results.fail(name.rpartition("::")[2], record["reason"])
    if not outcomes:
        run.results.check("checks", "failed", "none was run")


def sanitize(run: Run, tool: str) -> None:
    """Run a small case of every kernel under one of compute-sanitizer's tools."""
    from tests.gpu.small_cases import CUDA_CASES

    if not run.results.device["name"].startswith("CUDA") or not run.args.sanitizer:
        run.results.skip(tool, "there is no compute-sanitizer for this device")
        return
    # The bindings ask the driver for functions that it may lack, which would count as errors.
    command = [*run.args.sanitizer, "--tool", tool, *["--report-api-errors", "no"] * (tool == "memcheck")]
    command += child.command(run.args, "small_cases", child.ITEM_SECONDS * run.processes.scale)
    records, summaries = [], []
    for done, own in run.processes.run_items(tool, command, len(CUDA_CASES), 150):
        records += own
        summaries.append(_SANITIZER_SUMMARY.search(done.stdout + done.stderr))
    for name, record in zip(CUDA_CASES, records, strict=False):
        if "failure" in record:
            run.results.fail(f"{name} under {tool}", record["failure"])
    passed = sum("failure" not in record for record in records)
    found = f"{sum(int(one[1]) for one in summaries if one)} reports" if any(summaries) else "no summary"
    is_clean = passed == len(CUDA_CASES) and found == "0 reports"
    run.results.check(tool, "ok" if is_clean else "failed", f"{passed} of {len(CUDA_CASES)} cases passed; {found}")


def compare_logits(run: Run, model: RandomModel) -> None:
    """Some faults, such as an index that overflows, show only at full size."""
    if run.can_run(what := f"logits of {model.label}", model, 0):
        done = run.processes.run(what, child.command(run.args, "logits", model.path(run.args.folder)), 60)
        for record in done.records:
            error, limit = record["error"], _MAX_ERROR_WITH_EXPERTS if model.has_experts else _MAX_LOGITS_ERROR
            run.results.check(what, "ok" if error <= limit else "failed", f"{error:.2g} from the CPU's")
        if not done.records:
            run.results.miss(what, done)


def sweep_settings(run: Run) -> None:
    """Time and check each setting. As the only stage, it has the whole budget."""
    args, records = run.args, []
    trials = sweep.trials(args.sweep, args.models, args.sizes.depth)
    seconds, limit = child.ITEM_SECONDS * run.processes.scale, args.seconds if list(args.only) == ["sweep"] else 70
    command = child.command(args, "time_settings", json.dumps(run.results.device), seconds)
    for _, own in run.processes.run_items("the sweep", command, len(trials), limit):
        records += own
    for (work, tuning), record in zip(trials, records, strict=False):
        run.results.sweeps.append({"work": str(work), "setting": sweep.setting_name(tuning)} | record)
        if "failure" in record:
            run.results.fail(f"{work}, {sweep.setting_name(tuning)}", record["failure"])
    if distinct := [record for record in records if "same_as" not in record]:
        passed = sum("failure" not in record for record in distinct)
        run.results.check("sweep", "ok" if passed == len(distinct) else "failed", f"{passed} of {len(distinct)} right")
    if len(records) < len(trials):
        run.results.skip(f"{len(trials) - len(records)} of the sweep's settings", NO_TIME)
