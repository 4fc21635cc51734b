"""A device's compiled kernels. They stay loaded until the process ends."""

import logging
from collections.abc import Callable, Sequence

from pyllama.backends.gpu.driver import Driver, Kernel, Launch, Pointer
from pyllama.backends.gpu.source import Unit, source_of
from pyllama.backends.gpu.steps import Step
from pyllama.ggml.tensor import Tensor

log = logging.getLogger(__name__)


def _nowhere(tensor: Tensor) -> Pointer:
    raise TypeError(f"a step outside a program cannot read {tensor}")


class Library:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.modules: dict[Unit, object] = {}
        self.timed_run: Callable[..., None] | None = None  # a profile's, which takes the place of programs' plans

    def plan(self, steps: Sequence[Step]) -> Callable[[], None]:
        """Call this, and what it gives, in a session of the driver."""
        return self.driver.plan(self.launches(steps))

    def launches(self, steps: Sequence[Step], locate: Callable[[Tensor], Pointer] = _nowhere) -> list[Launch]:
        """Builds any kernels that are new, so call it in a session."""
        launches = []
        for unit, signature, groups, arguments in steps:
            if unit not in self.modules:
                log.debug("building %s for %s", unit, self.driver.name)
                self.modules[unit] = self.driver.build(source_of(unit, self.driver.dialect))
            located = [locate(argument) if isinstance(argument, Tensor) else argument for argument in arguments]
            launches.append(Launch(Kernel(self.modules[unit], signature), groups, located))
        return launches
