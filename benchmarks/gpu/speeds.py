"""The stages that run llama-bench, in turns with another build's."""

import re
import statistics
from typing import NamedTuple

from benchmarks.gpu import child
from benchmarks.gpu.models import RandomModel
from benchmarks.gpu.options import Sizes
from benchmarks.gpu.processes import Finished
from benchmarks.gpu.results import Record
from benchmarks.gpu.run import Run
from pyllama.backends.cpu.host import default_threads
from pyllama.ggml.types import round_up
from tools.bench.report import test_name

_PROFILE = re.compile(r"^.*\nLimits: .*?\n(?:.*\n)*?total .*", re.MULTILINE)
_CONTEXT_STEP = 256  # to which llama.cpp rounds each sequence's context up


class Job(NamedTuple):
    """The tests of one start of llama-bench."""

    model: RandomModel
    prompt: int
    generated: int
    repetitions: int
    depth: int = 0
    sequences: tuple[int, ...] = (1,)
    baseline: str = ""  # "-ngl 0" or "--cpu-moe"
    round: int = 0

    def name_of(self, record: Record) -> str:
        return f"{test_name(record)} {self.baseline}".strip()

    @property
    def tests(self) -> list[str]:
        sizes = [(self.prompt, 0)] * bool(self.prompt) + [(0, self.generated)]
        return [
            self.name_of({"n_prompt": prompt, "n_gen": generated, "n_depth": self.depth, "n_parallel": count})
            for count in self.sequences
            for prompt, generated in sizes
        ]

    def title(self, tests: list[str]) -> str:
        return f"{self.model.label} {', '.join(tests)}{f' (round {self.round + 1})' * bool(self.round)}"

    @property
    def limit(self) -> float:
        """In seconds: several times what a large card should take."""
        is_slow = self.baseline or (self.depth and self.prompt)
        return (80 if is_slow else 50) * (1.5 if self.model.has_experts else 1)

    def flags(self, path: object) -> list[object]:
        """Those that every llama-bench takes."""
        flags = ["-m", path, "-p", self.prompt, "-n", self.generated, "-r", self.repetitions, "-o", "jsonl"]
        flags += ["-t", default_threads(), "-ngl", 0 if self.baseline == "-ngl 0" else 999]
        flags += ["-ncmoe", self.model.config["num_hidden_layers"]] * (self.baseline == "--cpu-moe")
        return flags + ["-d", self.depth] * bool(self.depth)


def jobs_of(stage: str, model: RandomModel, sizes: Sizes) -> list[Job]:
    usual = Job(model, sizes.prompt, sizes.generated, sizes.repetitions)
    baselines = ["--cpu-moe"] * model.has_experts + ["-ngl 0"]
    return {
        "speed": [usual],
        "depth": [usual._replace(depth=sizes.depth)],
        "sequences": [usual._replace(prompt=0, depth=sizes.sequence_depth, sequences=sizes.sequences)],
        "baselines": [usual._replace(repetitions=1, baseline=baseline) for baseline in baselines],
    }[stage]


def _record(run: Run, job: Job, engine: str, records: list[Record]) -> list[str]:
    """Keep the records' speeds. Gives the tests that have none."""
    for record in records:
        speed = {"model": job.model.label, "test": job.name_of(record), "engine": engine, "round": job.round}
        run.results.speeds.append(speed | {"speed": statistics.median(record["samples_ts"]), "record": record})
    return [test for test in job.tests if test not in map(job.name_of, records)]


def _ours(run: Run, job: Job, *, profiles: bool) -> None:
    flags = [*job.flags(job.model.path(run.args.folder)), "-npl", ",".join(map(str, job.sequences))]
    flags += ["-dev", run.results.device["name"], *["--profile"] * profiles]
    done = run.processes.run(job.title(job.tests), child.command(run.args, "bench", *flags), job.limit)
    run.results.profiles += (found := _PROFILE.findall(done.stderr))
    missing = _record(run, job, "pyllama", done.records)
    if profiles and len(found) < len(done.records):  # the test itself was sound, and so may the later ones be
        run.results.miss(f"the profile of {job.title([job.name_of(done.records[-1])])}", done)
        if missing:
            _ours(run, job, profiles=False)
    elif missing or done.failure:
        run.results.miss(job.title(missing or job.tests), done)


def _batched(run: Run, job: Job, title: str) -> tuple[Finished, list[Record]]:
    """llama.cpp has another program for several sequences. Its records are given as llama-bench's."""
    context = max(job.sequences) * round_up(job.depth + job.generated, _CONTEXT_STEP)
    flags = ["-m", job.model.path(run.args.folder), "-t", default_threads(), "-ngl", 999, "-c", context]
    flags += ["-npp", job.depth, "-ntg", job.generated, "-npl", ",".join(map(str, job.sequences))]
    done = run.processes.run(title, [*run.args.other_batched, *flags, "--output-format", "jsonl"], job.limit)
    return done, [
        one
        | {"n_prompt": 0, "n_gen": one["tg"], "n_depth": one["pp"], "n_parallel": one["pl"]}
        | {"samples_ts": [one["speed_tg"]]}
        for one in done.records
        if "speed_tg" in one
    ]


def _theirs(run: Run, job: Job) -> None:
    title = f"the other build's {job.title(job.tests)}"
    if job.sequences == (1,):
        done = run.processes.run(title, [*run.args.other, *job.flags(job.model.path(run.args.folder))], job.limit)
        records = [{"n_depth": 0} | record for record in done.records if "samples_ts" in record]
    elif run.args.other_batched:
        done, records = _batched(run, job, title)
    else:
        run.results.skip(title, "it has no llama-batched-bench")
        return
    if missing := _record(run, job, "other", records):
        run.results.miss(f"the other build's {job.title(missing)}", done)


def measure(run: Run, job: Job) -> None:
    """One turn for each engine."""
    cells = max(job.sequences) * (job.depth + max(job.prompt, job.generated))
    kept_back = {"": (), "--cpu-moe": ("_exps",), "-ngl 0": (".weight",)}[job.baseline]
    if run.can_run(job.title(job.tests), job.model, 0 if job.baseline == "-ngl 0" else cells, kept_back):
        _ours(run, job, profiles=not job.baseline and not job.round)
        if run.args.other:
            _theirs(run, job)
