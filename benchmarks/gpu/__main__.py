"""The order of a run: what is worth most comes first, because the budget may end it at any point."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.gpu import checks, options, speeds
from benchmarks.gpu.run import Run

_SHOWN_PROFILES, _SHOWN_KERNELS = 2, 8
# A stage is first run for the one model that says most, and for the others only after every stage has had its turn.
_FIRST_MODELS = {"depth": ("8B",), "sequences": ("8B",), "baselines": ("30B-A3B", "7B")}


def _untimed(run: Run) -> None:
    """What measures no time runs side by side."""
    only, tasks = run.args.only, []
    (run.args.out / checks.OUTCOMES).write_bytes(b"")
    if set(only) - {"checks", "sanitizer", "sweep"}:
        tasks += [partial(run.write, model) for model in run.models_to_write()]
    if "checks" in only:
        tasks.append(partial(checks.run_suites, run, alone=False))
    if "sanitizer" in only:
        tasks += [partial(checks.sanitize, run, tool) for tool in checks.SANITIZERS]
    with ThreadPoolExecutor(max(len(tasks), 1)) as threads:
        for future in [threads.submit(task) for task in tasks]:
            future.result()
    if "checks" in only:
        checks.run_suites(run, alone=True)
        checks.report_suites(run)


def _in_turn(run: Run) -> Iterator[Callable[[], None]]:
    """What has the device to itself."""
    args, later = run.args, []

    def jobs(stage: str) -> list[speeds.Job]:
        return [job for model in args.models for job in speeds.jobs_of(stage, model, args.sizes) if stage in args.only]

    yield from (partial(speeds.measure, run, job) for job in jobs("speed"))
    yield from (partial(checks.compare_logits, run, model) for model in args.models if "logits" in args.only)
    for stage, names in _FIRST_MODELS.items():
        own = jobs(stage)
        first = [job for name in names for job in [one for one in own if one.model.name == name][:1]] or own[:1]
        later += [job for job in own if job not in first]
        yield from (partial(speeds.measure, run, job) for job in first)
    if "sweep" in args.only:
        yield partial(checks.sweep_settings, run)
    later += [job._replace(round=at) for at in range(1, args.rounds if args.other else 1) for job in jobs("speed")]
    yield from (partial(speeds.measure, run, job) for job in later)


def _save(run: Run) -> None:
    run.results.seconds = run.processes.elapsed
    run.results.save(run.args.out)


def main(argv: Sequence[str]) -> int:
    run = Run(options.parse(argv))

    def interrupt(*_: object) -> None:
        run.results.fail("the run", "it was interrupted")
        run.processes.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        if run.open_device():
            _untimed(run)
            for step in _in_turn(run):
                _save(run)
                step()
    finally:
        run.processes.stop()
        _save(run)
        for profile in run.results.profiles[:_SHOWN_PROFILES]:
            lines = profile.splitlines()
            print(*lines[:-3][: 3 + _SHOWN_KERNELS], *lines[-3:], sep="\n", end="\n\n")
        print(*filter(None, [run.results.sweep_table(), f"All of it is in {run.args.out}."]), sep="\n\n", end="\n\n")
        print(run.results.summary())
    return int(run.results.has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
