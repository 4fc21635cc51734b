"""Progress of slow work, sent through `logging` so that the library itself prints nothing."""

import logging
from dataclasses import dataclass

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """The message of a record on this module's logger."""

    task: str
    done: int = 0
    total: int | None = None  # None if unknown

    def __str__(self) -> str:
        return self.task if self.total is None else f"{self.task}: {100 * self.done // max(self.total, 1)}%"


def report(task: str, done: int = 0, total: int | None = None) -> None:
    log.info(Progress(task, done, total))
