"""What a run has found so far, and its tables."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from benchmarks.gpu.processes import Finished

Record = dict[str, Any]
State = Literal["ok", "failed", "skipped"]

_MAX_LISTED, _MAX_REASON = 10, 160  # failures in the table, and the characters of each


@dataclass
class Results:
    device: Record = field(default_factory=dict)
    seconds: float = 0.0
    checks: list[Record] = field(default_factory=list)  # what, state and detail
    failures: list[Record] = field(default_factory=list)  # what and reason
    skipped: list[Record] = field(default_factory=list)
    speeds: list[Record] = field(default_factory=list)  # model, test, engine, round, speed and the tool's own record
    profiles: list[str] = field(default_factory=list)
    sweeps: list[Record] = field(default_factory=list)  # work and setting, and then what Sweeper.measure gives

    def check(self, what: str, state: State, detail: str) -> None:
        self.checks.append({"what": what, "state": state, "detail": detail})

    def fail(self, what: str, reason: str) -> None:
        self.failures.append({"what": what, "reason": reason})

    def skip(self, what: str, reason: str) -> None:
        self.skipped.append({"what": what, "reason": reason})

    def miss(self, what: str, done: Finished) -> None:
        """Note why a child gave no result."""
        (self.skip if done.is_cut_short else self.fail)(what, done.failure or "it printed no result")

    @property
    def has_failed(self) -> bool:
        return bool(self.failures) or any(check["state"] == "failed" for check in self.checks)

    def save(self, folder: Path) -> None:
        texts = {"results.json": json.dumps(asdict(self), indent=1), "summary.md": self.summary()}
        texts |= {"profiles.txt": "\n\n".join(self.profiles), "sweeps.md": self.sweep_table()}
        for name, text in texts.items():
            (folder / name).write_text(f"{text}\n", encoding="utf-8")

    def _heading(self) -> str:
        device = self.device
        if not device:
            return "No device was opened."
        text = (
            f"{device['name']} ({device['description']}), {device['free'] / 2**30:.1f} GiB free, {self.seconds:.0f} s."
        )
        if "read_bytes" in device:
            read, int8, floats = (
                device[name] / 1e9 for name in ("read_bytes", "byte_multiply_adds", "float_multiply_adds")
            )
            text += (
                f" Limits: {read:.1f} GB/s; {int8:.0f} G multiply-adds a second in 8 bits, {floats:.0f} G in float32;"
                f" {1e6 * device['launch_seconds']:.1f} us a launch."
            )
        return text

    def _speed_rows(self) -> Iterator[list[str]]:
        """A ratio is the median over rounds. Where the other build ran a test in several ways, its fastest counts."""
        rounds: dict[tuple[str, str], dict[str, dict[int, float]]] = {}
        for one in self.speeds:
            own = rounds.setdefault((one["model"], one["test"]), {"pyllama": {}, "other": {}})[one["engine"]]
            own[one["round"]] = max(one["speed"], own.get(one["round"], 0.0))
        models = list(dict.fromkeys(model for model, _ in rounds))
        for (model, test), engines in sorted(rounds.items(), key=lambda item: models.index(item[0][0])):
            ours, theirs = engines.values()
            ratios = [ours[at] / theirs[at] for at in ours.keys() & theirs.keys()]
            yield [model, test, _median(ours.values(), 1), _median(theirs.values(), 1), _median(ratios, 2)]

    def sweep_table(self) -> str:
        rows = []
        for work, records in groupby(self.sweeps, lambda record: record["work"]):
            if timed := [record for record in records if "seconds" in record]:
                best = min(timed, key=lambda record: record["seconds"])
                usual = [1e6 * record["seconds"] for record in timed if record["setting"] == "default"]
                times = _median(usual, 1), f"{1e6 * best['seconds']:.1f}", f"{1e6 * best['floor']:.1f}"
                rows.append([work, best["setting"], *times, f"{max(best['samples']) / min(best['samples']) - 1:.0%}"])
        return _table(["Work", "Fastest setting", "Default, us", "Fastest", "Floor", "Spread"], rows, 2)

    def summary(self) -> str:
        checks = [[check["what"], check["state"].replace("failed", "FAILED"), check["detail"]] for check in self.checks]
        failures = [f"- FAILED {one['what']}: {one['reason'][:_MAX_REASON]}" for one in self.failures[:_MAX_LISTED]]
        if (more := len(self.failures) - _MAX_LISTED) > 0:
            failures.append(f"- and {more} more, in results.json")
        reasons: dict[str, list[str]] = {}
        for one in self.skipped:
            reasons.setdefault(one["reason"], []).append(one["what"])
        skipped = [f"- Skipped, as {reason}: {'; '.join(names)}" for reason, names in reasons.items()]
        has_other = any(one["engine"] == "other" for one in self.speeds)
        headings = ["Model", "Test", "Tokens a second", "Other build", "Ratio"][: 5 if has_other else 3]
        parts = [self._heading(), _table(["Check", "Result", "Detail"], checks, 3)]
        parts += [_table(headings, [*self._speed_rows()], 2), "\n".join(failures + skipped)]
        return "\n\n".join(filter(None, parts))


def _median(values: Any, places: int) -> str:
    return f"{statistics.median(values):.{places}f}" if values else ""


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Markdown that is also easy to read as it is. Cells beyond the headings are left out."""
    if not rows:
        return ""
    widths = [max(len(row[at]) for row in (headings, *rows)) for at in range(len(headings))]
    rule = ["-" * width if at < text_columns else "-" * (width - 1) + ":" for at, width in enumerate(widths)]

    def line(row: Sequence[str]) -> str:
        cells = (row[at].ljust(width) if at < text_columns else row[at].rjust(width) for at, width in enumerate(widths))
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, (headings, rule, *rows)))
