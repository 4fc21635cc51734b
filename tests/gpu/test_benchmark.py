from itertools import count
from types import SimpleNamespace

from benchmarks import gpu


def test_the_benchmark_needs_no_more_than_the_tests_and_counts_what_it_reads(device, monkeypatch):
    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=count().__next__))  # each round takes a second
    assert gpu.bandwidth(device, 64 << 10) == 10 * (64 << 10)
