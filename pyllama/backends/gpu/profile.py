"""Each kernel's time on a device, by the device's own clock, and the work that it did."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyllama.backends.costs import Cost, cost_of
from pyllama.backends.gpu.attention import AttendPages
from pyllama.backends.gpu.library import Library
from pyllama.backends.gpu.program import GpuProgram
from pyllama.backends.products import Product
from pyllama.ggml.graph import Feeds
from pyllama.ggml.tensor import Tensor


def kernel_cost(node: Tensor, feeds: Feeds) -> tuple[str, Cost]:
    """As `cost_of`, for a node of a graph that is fused for a GPU."""
    if isinstance(node.op, AttendPages):
        node = Tensor(node.shape, node.type, node.op.whole, node.sources)
    return cost_of(node, feeds)


class GpuProfile:
    """Run the same work twice: within `recording(each=False)`, and within `recording(each=True)`.

    Timing every kernel slows a device, so the first gives the true total, and the second how it is divided.
    """

    def __init__(self, library: Library) -> None:
        self._library = library
        self.device_seconds = 0.0
        self.launches: Counter[str] = Counter()
        self._costs: dict[str, Cost] = defaultdict(Cost)

    @contextmanager
    def recording(self, *, each: bool) -> Iterator[None]:
        """Times every program that runs on the device meanwhile."""
        timers: dict[object, Callable[[], list[float]]] = {}  # by plan, which lapses when the arena moves

        def run(program: GpuProgram, plan: object, feeds: Feeds) -> None:
            if plan not in timers:
                timers[plan] = self._library.driver.timer(list(program.launches()), each=each)
            if each:
                self._add(program, timers[plan](), feeds)
            else:
                self.device_seconds += sum(timers[plan]())

        self._library.timed_run = run
        try:
            yield
        finally:
            self._library.timed_run = None

    def _add(self, program: GpuProgram, seconds: list[float], feeds: Feeds) -> None:
        name = ""
        for nodes, step, own in zip(program.work, program.steps, seconds, strict=True):
            costs = [kernel_cost(node, feeds) for node in nodes]
            if nodes:  # otherwise it goes on with the last step's
                matrices = [what for what, _ in costs if isinstance(nodes[0].op, Product)]
                name = " ".join([step.unit.name, *dict.fromkeys(matrices)])
            for _, cost in costs:
                self._costs[name].add(cost, 0.0)
            self._costs[name].seconds += own
            self.launches[name] += 1

    @property
    def overhead(self) -> float:
        """The seconds that timing added to each kernel."""
        excess = sum(cost.seconds for cost in self._costs.values()) - self.device_seconds
        return max(excess, 0.0) / max(self.launches.total(), 1)

    def costs(self) -> dict[str, Cost]:
        """By kernel, less the overhead. They add up to no more than `device_seconds`."""
        overhead, costs = self.overhead, {name: Cost() for name in self._costs}
        net = {name: max(cost.seconds - overhead * self.launches[name], 0.0) for name, cost in self._costs.items()}
        scale = min(self.device_seconds / (sum(net.values()) or 1.0), 1.0)  # below 1 if some were shorter than that
        for name, cost in costs.items():
            cost.add(self._costs[name], scale * net[name])
        return costs
