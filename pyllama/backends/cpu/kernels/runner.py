"""Runs a plan on the threads of a pool.

Threads claim tasks from one counter and report them to another. A task waits until the levels before
its own are reported done. Nothing waits for a thread as such, so a plan finishes with whichever
workers turn up, and a busy machine slows it only in proportion.
"""

from llvmlite import ir

from pyllama.backends.cpu import control
from pyllama.backends.cpu.simd.bridge import kernel, scalar, staged
from pyllama.backends.cpu.simd.forms import spin_hint
from pyllama.backends.cpu.simd.values import I64, Value, builder, intrinsic, load, pointer

_SPINS_PER_YIELD = 512  # some microseconds
_PATIENCE = 128 * _SPINS_PER_YIELD  # a millisecond or two, which outlasts the Python between two tokens


@staged
def field(spec: None, address: Value) -> Value:
    return load(address, I64)


@staged
def observe(spec: None, address: Value) -> Value:
    return Value(builder().load_atomic(pointer(address), "seq_cst", 8, typ=I64))


@staged
def publish(spec: None, address: Value, value: Value) -> None:
    builder().atomic_rmw("xchg", pointer(address), value.raw, "seq_cst")


@staged
def fetch_add(spec: None, address: Value, amount: Value) -> Value:
    return Value(builder().atomic_rmw("add", pointer(address), amount.raw, "seq_cst"))


@staged
def call(spec: None, function: Value, first: Value, second: Value, third: Value) -> None:
    """Also calls functions that take fewer arguments, which every 64-bit convention allows."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * 3)
    builder().call(builder().inttoptr(function.raw, kind.as_pointer()), [first.raw, second.raw, third.raw])


@staged
def clock(spec: None) -> Value:
    return Value(intrinsic("llvm.readcyclecounter", I64))


@staged
def pause(spec: None) -> None:
    spin_hint()


@scalar
def spin_wait(pool: int, attempt: int) -> None:
    """One step of a spin-wait: spin at first, now and then let another thread run, and in the end sleep."""
    if attempt > _PATIENCE:
        call(field(pool + control.SLEEP_FUNCTION), field(pool + control.SLEEP_ARGUMENT), 0, 0)
    elif attempt % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        call(field(pool + control.YIELD_FUNCTION), 0, 0, 0)
    else:
        pause()


@scalar
def await_tasks(pool: int, count: int) -> None:
    attempt = 0
    while observe(pool + control.TASKS_DONE) < count:
        spin_wait(pool, attempt)
        attempt += 1


@scalar
def work(pool: int, plan: int, thread: int) -> None:
    scratch = field(plan + control.SCRATCH) + thread * field(plan + control.SCRATCH_STRIDE)
    step = plan + control.HEADER_BYTES
    known_done = unreported = index = 0
    ticks = field(plan + control.TICKS)
    task = fetch_add(pool + control.NEXT_TASK, 1)
    while task < field(plan + control.N_TASKS):
        while task >= field(step + control.END_TASK):
            step, index = step + field(step + control.STEP_BYTES), index + 1
        if field(step + control.AFTER_TASKS) > known_done:
            fetch_add(pool + control.TASKS_DONE, unreported)
            known_done, unreported = field(step + control.AFTER_TASKS), 0
            await_tasks(pool, known_done)
        started = clock() if ticks else 0
        call(field(step + control.FUNCTION), step + control.ARGUMENTS, task - field(step + control.FIRST_TASK), scratch)
        if ticks:
            fetch_add(ticks + 8 * (thread * (field(plan + control.N_STEPS) + 1) + index), clock() - started)
        unreported += 1
        task = fetch_add(pool + control.NEXT_TASK, 1)
    fetch_add(pool + control.TASKS_DONE, unreported)


@kernel
def lead(plan: int, _: int, pool: int) -> None:
    """Run `plan`. On return no worker is reading it."""
    ticks = field(plan + control.TICKS)
    started = clock() if ticks else 0
    publish(pool + control.NEXT_TASK, 0)
    publish(pool + control.TASKS_DONE, 0)
    publish(pool + control.OPEN_PLAN, plan)
    fetch_add(pool + control.EPOCH, 1)
    work(pool, plan, 0)
    await_tasks(pool, field(plan + control.N_TASKS))
    publish(pool + control.OPEN_PLAN, 0)
    attempt = 0
    while observe(pool + control.ACTIVE_WORKERS) > 0:
        spin_wait(pool, attempt)
        attempt += 1
    if ticks:
        fetch_add(ticks + 8 * field(plan + control.N_STEPS), clock() - started)


@kernel
def follow(thread: int, _: int, pool: int) -> None:
    """Help with each plan that starts, and return once none has needed this thread for a while."""
    seen, attempt = -1, 0
    while attempt < _PATIENCE:
        epoch = observe(pool + control.EPOCH)
        if epoch != seen:
            seen = epoch
            fetch_add(pool + control.ACTIVE_WORKERS, 1)  # before the plan is read, so that `lead` keeps it alive
            plan = observe(pool + control.OPEN_PLAN)
            if plan != 0 and thread < field(plan + control.N_THREADS):
                work(pool, plan, thread)
                attempt = 0
            fetch_add(pool + control.ACTIVE_WORKERS, -1)
        spin_wait(pool, attempt)
        attempt += 1
