"""What every stage of a run works with."""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu import child
from benchmarks.gpu.models import RandomModel
from benchmarks.gpu.processes import Processes
from benchmarks.gpu.results import Results

_SPARE_DISK = 1 << 30
_SPARE_SHARE = 0.05  # of a card's free memory, for scratch


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        args.out.mkdir(parents=True, exist_ok=True)
        self.args, self.results, self.processes = args, Results(), Processes(args.seconds, args.out / "log.txt")

    def open_device(self) -> bool:
        """Find the device, and measure its limits."""
        done = self.processes.run("the device and its limits", child.command(self.args, "describe"), 45)
        for record in done.records:
            self.results.device |= record
        if done.failure:
            self.results.fail("measuring the limits" if done.records else "opening the device", done.failure)
        return bool(done.records)

    def models_to_write(self) -> list[RandomModel]:
        """Those that are not there yet, as far as the disk has room."""
        self.args.folder.mkdir(parents=True, exist_ok=True)
        free, chosen = shutil.disk_usage(self.args.folder).free - _SPARE_DISK, []
        for model in self.args.models:
            if not model.path(self.args.folder).exists():
                if (nbytes := sum(tensor.nbytes for tensor in model.tensors())) > free:
                    self.results.skip(model.label, f"{self.args.folder} has too little room")
                else:
                    free -= nbytes
                    chosen.append(model)
        return chosen

    def write(self, model: RandomModel) -> None:
        what, index = f"writing {model.label}", self.args.models.index(model)
        with tempfile.TemporaryDirectory(dir=self.args.folder) as folder:  # a child that is killed cannot tidy up
            partial = Path(folder, "partial")
            done = self.processes.run(what, child.command(self.args, "write", index, partial), 150)
            if done.failure:
                self.results.miss(what, done)
            else:
                partial.replace(model.path(self.args.folder))

    def can_run(self, what: str, model: RandomModel, cells: int, kept_back: Sequence[str] = ()) -> bool:
        """Whether the model was written, and fits the device but for tensors that have one of those words."""
        if not model.path(self.args.folder).exists():
            self.results.skip(what, "the model was not written")
            return False
        weights = sum(one.nbytes for one in model.tensors() if not any(word in one.name for word in kept_back))
        if weights + model.cache_bytes(cells) > (1 - _SPARE_SHARE) * self.results.device["free"]:
            self.results.skip(what, "the device has too little memory")
            return False
        return True
