"""A device's compiled kernels. They stay loaded until the process ends."""

import logging
from collections.abc import Callable, Sequence
from typing import cast

from pyllama.backends.gpu.driver import Driver, GroupTooLargeError, Launch
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Pointer, Step, Unit

log = logging.getLogger(__name__)


class Library:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.kernels: dict[Unit, object] = {}
        self.timed_run: Callable[..., None] | None = None  # a profile's, which takes the place of programs' plans

    def kernel(self, unit: Unit) -> object:
        """Builds it if it is new, so call this in a session.

        One that cannot have its threads lowers `driver.features.threads` as it raises, and steps must be made anew.
        Every kernel then has smaller groups, since those that must agree in their bits must agree in that.
        """
        if (kernel := self.kernels.get(unit)) is None:
            driver = self.driver
            log.debug("building %s for %s", unit, driver.name)
            try:
                kernel = self.kernels[unit] = driver.build(driver.routine_of(unit))
            except GroupTooLargeError as error:
                if unit.threads > MIN_THREADS:
                    log.info("%s, so groups are limited to %d threads", error, unit.threads // 2)
                    driver.features = driver.features._replace(threads=unit.threads // 2)
                raise
        return kernel

    def plan(self, steps: Sequence[Step]) -> Callable[[], None]:
        """Call this, and what it gives, in a session of the driver."""
        return self.driver.plan(self.launches(steps))

    def launches(self, steps: Sequence[Step]) -> list[Launch]:
        """A driver can take them if their operands are pointers, not tensors. Call this in a session."""
        return [
            Launch(self.kernel(unit), groups, cast(list[Pointer | float], arguments), effort)
            for unit, groups, arguments, effort in steps
        ]
