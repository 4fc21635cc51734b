"""Work that pauses between micro-batches, so that its caller can serve others in between, or give it up."""

from collections.abc import Generator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]


def run_steps(steps: Steps[T]) -> T:
    """Run the work to its end, and give its result."""
    with closing(steps):
        try:
            while True:
                next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
