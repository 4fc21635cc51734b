import json
import re

import numpy as np
import pytest

from pyllama.backends.costs import PeakRates
from pyllama.backends.gpu.limits import GpuLimits, measure_limits
from pyllama.backends.gpu.profile import GpuProfile
from pyllama.ggml import GgmlType, Graph, ops
from tests.support import commands
from tests.support.op_cases import CASES, Case
from tools.bench.gpu_profile import kernel_table


def profiled(device, build):
    case = Case(device.backend())
    program, profile = case.backend.compile(Graph(build(case))), GpuProfile(device.library)
    plain = program.run(case.feeds)
    for each in (False, True):
        program.run({x: value * 0 for x, value in case.feeds.items()})  # so that old results cannot pass
        with profile.recording(each=each):
            np.testing.assert_equal(program.run(case.feeds), plain)
    return profile


def two_matmuls(case):
    return [ops.matmul(case.floats(1, 64), case.matrix(GgmlType.F16, 40, 64)) for _ in range(2)]


def test_kernels_are_timed_within_the_whole_and_their_work_is_counted(device):
    profile = profiled(device, two_matmuls)
    [(name, cost)] = profile.costs().items()
    assert (name, profile.launches[name], cost.multiply_adds) == ("matvec_plain Matmul F16 40x64", 2, 2 * 40 * 64)
    assert cost.nbytes == 2 * (2 * 40 * 64 + 4 * 64 + 4 * 40)
    assert 0 < cost.seconds <= profile.device_seconds * (1 + 1e-9)


def attention_kernels(device):
    """Those for an F16 cache: the first takes a token, and the last a prompt."""
    has_tensor_cores = "f16" in device.library.driver.features.matrix_elements
    return ["attend_flash"] if has_tensor_cores else ["attend_rows", "attend_tiles"]


def test_attention_counts_only_the_cells_that_are_seen(device):
    seen = 601 + (1 + 70 + 4 + 64 + 65) + sum(range(241, 291)) + 10
    costs = profiled(device, CASES["attention-grouped"]).costs()
    assert sum(costs[name].multiply_adds for name in attention_kernels(device)) == seen * 6 * 128


def test_the_table_takes_off_the_cost_of_timing_and_gives_the_larger_floor(device, monkeypatch):
    def timer(launches, *, each):
        return lambda: (device.library.driver.plan(launches)(), [0.004, 0.006] if each else [0.008])[1]

    monkeypatch.setattr(device.library.driver, "timer", timer)
    limits = GpuLimits(PeakRates(read_bytes=1e9, byte_multiply_adds=1e9, float_multiply_adds=2560e3), 2e-6)
    heading, _, *rows = kernel_table(profiled(device, two_matmuls), limits, 0.010).splitlines()
    assert "Timing added 1000.0 us to each" in heading
    assert [" ".join(row.split()) for row in rows] == [
        "matvec_plain Matmul F16 40x64 8.00 80.0% 2 4000.0 1000.00 4.0 float32",
        "between kernels 0.00 0.0%",
        "off this device 2.00 20.0%",
        "total 10.00 100.0% 2 5000.0 1000.00 5.0",
    ]


def test_limits_are_the_work_over_the_devices_time(device, monkeypatch):
    monkeypatch.setattr(device.library.driver, "timer", lambda launches, each: lambda: [0.5])
    threads = 16 * device.library.driver.units * 256
    assert measure_limits(device.library) == ((2 * (8 << 20), 2 * 512 * threads, 2 * 64 * threads), 0.5 / 64)


def test_llama_bench_profiles_a_gpu(device, tiny_path):
    flags = f"-m {tiny_path} -dev {device.name} -p 0 -n 3 -r 1 --profile -o json"
    done = commands.run_here("llama-bench", *flags.split())
    assert json.loads(done.stdout)[0]["n_gen"] == 3
    text = done.stderr.decode()
    assert re.search(rf"tg3, {device.name} .*\nLimits: [\d.]+ GB/s read", text)
    shares = {name: float(share) for name, share in re.findall(r"^(\S.*?) +[\d.]+ +([\d.]+)%", text, re.MULTILINE)}
    assert {"matvec Gated Q8_0 96x64", attention_kernels(device)[0], "off this device"} < shares.keys()
    assert shares.pop("total") == 100 == pytest.approx(sum(shares.values()), abs=0.05 * len(shares))
