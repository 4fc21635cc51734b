"""The memory through which Python and the native runner talk. Offsets are in bytes."""

# A pool's control block. What different threads write lies in different cache lines.
NEXT_TASK = 0
TASKS_DONE = 128
ACTIVE_WORKERS = 256
EPOCH = 384  # counts the runs started
OPEN_PLAN = 392  # the address of the plan that workers may join, or 0
YIELD_FUNCTION = 512
SLEEP_FUNCTION = 520
SLEEP_ARGUMENT = 528
CONTROL_BYTES = 640

# A plan is this header, then its steps.
N_TASKS, N_THREADS, SCRATCH, SCRATCH_STRIDE = 0, 8, 16, 24
TICKS, N_STEPS = 32, 40  # unless it is 0, TICKS has a row for each thread: its time in each step, then the run's
HEADER_BYTES = 48

# A step is these fields, then its kernel's arguments. Tasks are numbered through the whole plan.
FUNCTION, FIRST_TASK, END_TASK, AFTER_TASKS, STEP_BYTES = 0, 8, 16, 24, 32
ARGUMENTS = 40
