"""Prometheus metrics, under llama.cpp's names."""

from collections.abc import Iterator
from dataclasses import replace

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from ..call import Call, RouteResult
from ..errors import HttpError
from ..worker import Worker


def _ratio(count: float, per: float) -> float:
    return count / per if per else 0.0


class _MetricsCollector(Collector):
    """The metrics at one moment. Each value is read in one step, so the engine's thread need not pause."""

    def __init__(self, worker: Worker) -> None:
        self._totals, scheduler = replace(worker.totals), worker.engine.scheduler
        self._running, self._waiting = len(scheduler.running), len(scheduler.waiting)
        self._vision = worker.engine.vision

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens that were read.", totals.prompt_tokens),
            ("prompt_tokens_cached", "Prompt tokens that came from the cache.", totals.cached_tokens),
            ("prompt_seconds", "Time spent on prompts, summed over replies.", totals.prompt_seconds),
            ("tokens_predicted", "Tokens that were generated.", totals.generated_tokens),
            ("tokens_predicted_seconds", "Time spent generating, summed over replies.", totals.generation_seconds),
            ("n_decode", "Batches that were decoded.", totals.batches),
            ("spec_decode_num_draft_tokens", "Drafted tokens that were checked.", totals.drafted),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were right.", totals.accepted),
        ):
            yield CounterMetricFamily(f"llamacpp:{name}", meaning, value)
        if self._vision:
            meaning = "Images, or tiles of them, that the projector encoded."
            yield CounterMetricFamily("llamacpp:picture_chunks_encoded", meaning, self._vision.n_encoded)
        prefilling = _ratio(totals.prompt_tokens, totals.prompt_seconds)
        generating = _ratio(totals.generated_tokens, totals.generation_seconds)
        for name, meaning, value in (
            ("n_tokens_max", "The longest sequence so far.", totals.longest),
            ("prompt_tokens_seconds", "Mean prompt tokens a second.", prefilling),
            ("predicted_tokens_seconds", "Mean generated tokens a second, of one reply.", generating),
            ("requests_processing", "Replies that hold a slot.", self._running),
            ("requests_deferred", "Replies that wait for a slot.", self._waiting),
            ("n_busy_slots_per_decode", "Mean replies in a batch.", _ratio(totals.n_jobs, totals.batches)),
        ):
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)


async def metrics(call: Call) -> RouteResult:
    service = call.service
    if not service.settings.has_metrics:
        raise HttpError(501, "this server does not serve metrics; start it with --metrics")
    headers = {"content-type": "text/plain; version=0.0.4", "process-start-time-unix": str(service.started)}
    return Response(generate_latest(_MetricsCollector(service.worker)), headers=headers)
