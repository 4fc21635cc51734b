"""Small kernels that reach what WGSL and WebGPU do in a way of their own."""

import numpy as np
import pytest
from wgpu.backends.wgpu_native import lib

from pyllama.backends.gpu.driver import Launch
from pyllama.backends.gpu.language import F32, U32, Buffer, Float, Int, Var, item, kernel, table, thread, when
from pyllama.backends.gpu.language.functions import dot_bytes, from_half, store_half, to_half
from pyllama.backends.gpu.language.kernel import Pointer, bundled, trace
from pyllama.backends.gpu.language.teams import team_sum
from pyllama.errors import ComputeError, OutOfMemoryError
from tests.gpu.webgpu.plain import plain_device, plain_driver

SQUARES, CUBES = np.arange(65, dtype=np.uint32) ** 2, np.arange(64, dtype=np.uint32) ** 3


@pytest.fixture(params=["offered", "plain"])
def driver(request, device):
    return (device if request.param == "offered" else plain_device(device)).library.driver


def put(driver, data):
    with driver.session():
        pointer = driver.allocate(data.nbytes)
        driver.upload(pointer, data)
    return pointer._replace(nbytes=data.nbytes)


def get(driver, pointer, dtype=np.uint32):
    out = np.empty(pointer.nbytes // np.dtype(dtype).itemsize, dtype)
    with driver.session():
        driver.download(out, pointer)
    return out


def launch(driver, step):
    return Launch(driver.build(trace(step.unit, driver.features)), step.groups, step.arguments)


def run(driver, step):
    with driver.session():
        driver.plan([launch(driver, step)])()


@kernel
def narrow(x: Buffer, bits: Buffer, halves: Buffer, count: Int):
    with when(item() < count):
        bits.words[item()] = to_half(x.floats[item()])
        store_half(halves, item(), x.floats[item()])


def test_floats_round_to_the_nearest_f16_with_ties_to_even(driver):
    every = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32).clip(0, 65536)
    ties = (every[1:] + every[:-1]) / 2
    x = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [1e-45, 1e-20, 1e30, np.inf]])
    x = np.concatenate([x, -x, [np.nan, np.nan]]).astype(np.float32)
    bits, halves = put(driver, np.zeros_like(x)), put(driver, np.full(x.size, 0xFFFF, np.uint16))
    run(driver, narrow.for_each(x.size, 64, x=put(driver, x), bits=bits, halves=halves))
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16)
    np.testing.assert_array_equal(get(driver, bits)[:-2], expected.view(np.uint16)[:-2])
    np.testing.assert_array_equal(get(driver, bits).astype(np.uint16).view(np.float16), expected)
    np.testing.assert_array_equal(get(driver, halves, np.float16), expected)


@kernel
def widen(out: Buffer):
    out.floats[item()] = from_half(item().to(U32))


def test_every_f16_is_read_exactly(driver):
    run(driver, widen.in_groups(256, 256, out=(out := put(driver, np.zeros(65536, np.float32)))))
    np.testing.assert_array_equal(get(driver, out, np.float32), np.arange(65536, dtype=np.uint16).view(np.float16))


@kernel
def move(source: Buffer, to: Buffer, size: int, skip: Int):
    """Also reads the source in quads, so that its binding has them."""
    with when(source.quads[0].words[0].differs(0)):
        value = source.at(skip, 16).pieces(size)[item()]
        for at, word in enumerate(value.words if size == 8 else [value]):
            to.pieces(4 if size == 8 else size)[item() * (1 + (size == 8)) + at] = word


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("overlaps", [False, True])
def test_pieces_of_any_size_move_within_one_allocation_and_leave_their_neighbours(driver, size, overlaps):
    data = np.random.default_rng(0).integers(1, 256, 8192, np.uint8)
    whole, start = put(driver, data), 4096 + 48
    source = Pointer(whole.allocation, 16, 8000 if overlaps else 32 + 64 * size)
    run(driver, move.in_groups(1, 64, source=source, to=Pointer(whole.allocation, start, 64 * size), size=size, skip=2))
    data[start : start + 64 * size] = data[48 : 48 + 64 * size]
    np.testing.assert_array_equal(get(driver, whole, np.uint8), data)


@kernel
def count_up(out: Buffer):
    with when(thread().equals(0)):
        out.ints[item() // 64] += item() // 64


def test_every_group_of_a_launch_runs_once_beyond_the_limit_of_a_dispatch(driver):
    run(driver, count_up.in_groups(70_000, 64, out=(out := put(driver, np.zeros(70_001, np.uint32)))))
    assert get(driver, out).tolist() == [*range(70_000), 0]


@kernel
def filter(loop: Buffer, target: Float, common: Int):
    total = Var("switch", -(2**31))
    total.value += dot_bytes(loop.words[thread()], loop.words[thread() + 64], common) + (2**31 - 1)
    loop.floats[thread() + 128] = team_sum(total.value.to(F32) * target, 16)


def test_byte_products_and_team_sums_under_names_that_wgsl_reserves(driver):
    data = np.random.default_rng(0).integers(-128, 128, (3, 64, 4), np.int8)
    run(driver, filter.in_groups(1, 64, loop=(whole := put(driver, data)), target=0.5, common=-7))
    sums = ((data[0].astype(int) * data[1]).sum(axis=1) - 8).reshape(4, 16).sum(axis=1) / 2
    assert get(driver, whole, np.float32)[128:].tolist() == sums.repeat(16).tolist()


@kernel
def add_tables(x: Buffer, y: Buffer, out: Buffer):
    out.words[thread()] = x.words[thread()] + y.words[thread()] + table(SQUARES)[thread()] + table(CUBES)[63 - thread()]


def test_more_operands_than_bindings_share_them_and_tables_need_none(driver):
    data = np.random.default_rng(0).integers(0, 1000, (8, 3, 64), np.uint32)
    whole = put(driver, data)
    rows = [[Pointer(whole.allocation, 256 * (3 * part + at), 256) for at in range(3)] for part in range(8)]
    run(driver, bundled([add_tables.in_groups(1, 64, x=x, y=y, out=out) for x, y, out in rows]))
    expected = data[:, 0] + data[:, 1] + SQUARES[:64] + CUBES[::-1]
    np.testing.assert_array_equal(get(driver, whole).reshape(8, 3, 64)[:, 2], expected)


def test_operands_further_apart_than_a_binding_work_and_a_longer_one_is_refused(device):
    driver = plain_driver(device, maxStorageBufferBindingSize=4096)
    whole = put(driver, np.ones(1 << 14, np.uint32))
    x, y, out = (Pointer(whole.allocation, offset, 256) for offset in (0, 30_000, 60_000))
    run(driver, add_tables.in_groups(1, 64, x=x, y=y, out=out))
    np.testing.assert_array_equal(get(driver, out), 2 + SQUARES[:64] + CUBES[::-1])
    with pytest.raises(OutOfMemoryError, match=f"{driver.name}: a kernel needs .* in one piece"):
        run(driver, add_tables.in_groups(1, 64, x=x._replace(nbytes=5000), y=y, out=out))


def test_any_bytes_can_be_written_and_read(driver):
    rng = np.random.default_rng(0)
    whole = put(driver, mirror := np.zeros(41, np.uint8))
    for start, stop in np.sort(rng.integers(0, 42, (60, 2))).tolist():
        mirror[start:stop] = rng.integers(0, 256, stop - start)
        before, after = np.empty(stop - start, np.uint8), np.empty(stop - start, np.uint8)
        old = get(driver, whole, np.uint8)[start:stop]
        with driver.session():
            driver.download(before, whole.plus(start))
            driver.upload(whole.plus(start), mirror[start:stop])
            driver.download(after, whole.plus(start))
        assert (before.tolist(), after.tolist()) == (old.tolist(), mirror[start:stop].tolist())
        assert get(driver, whole, np.uint8).tolist() == mirror.tolist()


def test_a_result_larger_than_the_readback_buffer_arrives_whole(driver):
    data = np.random.default_rng(0).integers(0, 256, 20 << 20, np.uint8)
    assert (get(driver, put(driver, data)._replace(offset=3, nbytes=data.size - 4), np.uint8) == data[3:-1]).all()


def test_plans_that_take_turns_each_run_once_a_call(driver):
    outs = [put(driver, np.zeros(2, np.uint32)) for _ in range(6)]
    with driver.session():
        first = launch(driver, count_up.in_groups(2, 64, out=outs[0]))
        plans = [driver.plan([first._replace(arguments=[out])] * 200) for out in outs]
    for at in [0, 0, 0, *range(6), *range(6), *range(6), 5]:
        with driver.session():
            plans[at]()
    assert [get(driver, out)[1] for out in outs] == [1200, 600, 600, 600, 600, 800]


def test_large_results_are_spread_over_submissions(driver):
    nbytes = driver.limits.result_bytes
    with driver.session():
        out = driver.allocate(3 * nbytes)
        large = launch(driver, count_up.in_groups(3000, 64, out=out._replace(nbytes=3 * nbytes)))
        small = large._replace(groups=1, arguments=[out._replace(nbytes=4)])
        plan = driver.plan([small, small, large, small])
    assert [[one.groups for one in own] for own in plan.submissions] == [[1, 1], [1000], [1000], [1000], [1]]


def test_a_timer_runs_the_launches_and_gives_a_time_for_each(driver):
    out = put(driver, np.zeros(70_000, np.uint32))
    with driver.session():
        launches = [launch(driver, count_up.in_groups(groups, 64, out=out)) for groups in (2, 70_000)]
        each, whole = (driver.timer(launches, each=each)() for each in (True, False))
    assert (len(each), len(whole), get(driver, out)[1]) == (2, 1, 4)
    assert min(each[1], whole[0]) > 0


def test_a_lost_device_is_an_error_and_does_not_end_the_process(device):
    driver = plain_driver(device)
    with driver.session():
        plan = driver.plan([launch(driver, count_up.in_groups(1, 64, out=driver.allocate(4)))])
        plan(), plan()  # so that its commands are recorded already
    lib.wgpuDeviceDestroy(driver.device.handle)
    for _ in range(2):
        with pytest.raises(ComputeError, match=f"{driver.name}: the device was lost"), driver.session():
            plan()


def test_a_pass_that_the_system_drops_is_an_error_and_the_next_run_is_not(driver, monkeypatch):
    out = put(driver, np.zeros(2, np.uint32))
    with driver.session():
        plan = driver.plan([launch(driver, count_up.in_groups(2, 64, out=out))])
    with pytest.raises(ComputeError, match="stopped some of its work"), driver.session():  # noqa: PT012
        with monkeypatch.context() as patch:
            patch.setattr(driver.device, "submit", lambda commands: None)
            plan()
        plan()
    with driver.session():
        plan()
    assert get(driver, out)[1] == 2


def test_long_work_is_divided_by_its_effort_and_is_not_recorded_ahead(driver):
    nbytes = driver.limits.result_bytes
    with driver.session():
        usual = launch(driver, count_up.in_groups(1024, 64, out=driver.allocate(nbytes)._replace(nbytes=nbytes)))
        short, long = driver.plan([usual] * 9), driver.plan([usual._replace(effort=8)] * 9)
        for plan in (short, long) * 2:
            plan()
    assert [(len(plan.submissions), len(plan.recorded)) for plan in (short, long)] == [(9, 9), (72, 0)]
