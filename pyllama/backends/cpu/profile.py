"""Where the time of some runs went, and how much work was done in it."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pyllama.backends.cpu.fusion import MergeChunks
from pyllama.backends.cpu.plan import CpuPlan
from pyllama.backends.cpu.pool import Pool
from pyllama.ggml.graph import Feeds
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.varying import resized_feeds

if TYPE_CHECKING:
    from pyllama.backends.costs import Cost


class Profile:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.native_seconds = 0.0  # beyond the ops' own, threads were waiting for each other
        self._runs: list[tuple[Sequence[Tensor], Mapping[Tensor, Tensor], Feeds, np.ndarray]] = []

    def timed(
        self, pool: Pool, plan: CpuPlan, nodes: Sequence[Tensor], sized: Mapping[Tensor, Tensor]
    ) -> Callable[[Feeds], None]:
        """A function that runs the plan. `nodes` are those of its steps, and `sized` has them at its counts."""

        def run(feeds: Feeds) -> None:  # the sums are left for later, so that they do not slow the runs
            ticks = plan.count_ticks()
            started = time.perf_counter()
            pool.run(plan)
            seconds = time.perf_counter() - started
            self.native_seconds += seconds
            self._runs.append((nodes, sized, feeds, ticks[:, :-1].mean(axis=0) * (seconds / max(ticks[0, -1], 1))))

        return run

    def costs(self) -> "dict[str, Cost]":
        from pyllama.backends.costs import Cost, cost_of  # every start imports this module, and few need that one

        totals: dict[str, Cost] = defaultdict(Cost)
        for nodes, sized, given, seconds in self._runs:
            feeds = resized_feeds(given, sized)
            for node, own in zip(map(sized.__getitem__, nodes), seconds.tolist(), strict=True):
                name, work = ("Attention", Cost()) if isinstance(node.op, MergeChunks) else cost_of(node, feeds)
                totals[name].add(work, own)
        return dict(totals)
