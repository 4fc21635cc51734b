"""Programs, most of them random, give on the device what they give in Python."""

import operator
import random
from functools import reduce

import numpy as np
import pytest

from pyllama.backends.gpu.language import (
    U32,
    Buffer,
    Var,
    barrier,
    kernel,
    loop,
    otherwise,
    shared,
    thread,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import high_product

THREADS, VARIABLES = 64, 4
OPERATORS = (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor)


def random_block(rng, depth):
    """Statements over a growing list of values, which are read long after the variables that they came from change."""
    block = []
    for _ in range(14 - 3 * depth):
        kind = rng.choice(["get", "get", "set", "compute", "compute", "shift", "high"] + ["if", "loop"] * (depth < 2))
        inner = [random_block(rng, depth + 1) for _ in range({"if": 2, "loop": 1}.get(kind, 0))]
        block.append(
            (kind, rng.randrange(VARIABLES), -rng.randint(1, 4), -rng.randint(1, 4), rng.getrandbits(32), inner)
        )
    return block


def run(block, variables, values, staged):
    values = list(values)
    for kind, which, first, second, number, inner in block:
        a, b = values[first], values[second]
        if kind == "set":
            variables[which].value = a ^ b >> 3 ^ number
        elif kind == "if" and staged:
            for branch, body in zip((when(a < b), otherwise()), inner, strict=True):
                with branch:
                    run(body, variables, values, staged)
        elif kind == "if":
            run(inner[0] if a < b else inner[1], variables, values, staged)
        elif kind == "loop":
            for _ in loop("turn", 0, 3) if staged else range(3):
                run(inner[0], variables, values, staged)
        else:
            if kind == "high":
                value = high_product(a, b) if staged else a * b >> 32
            elif kind == "shift":
                value = a >> number % 32 if which % 2 else a << number % 32
            else:
                value = variables[which].value if kind == "get" else OPERATORS[number % 6](a, b if which else number)
            values.append(value if staged else value % 2**32)


class Plain:
    def __init__(self, value):
        self.value = value


@kernel
def program(data: Buffer, seed: int):
    values = [data.words[thread() * VARIABLES + at] for at in range(VARIABLES)]
    variables = [Var("x", value, U32) for value in values]
    run(random_block(random.Random(seed), 0), variables, values, staged=True)
    for at, variable in enumerate(variables):
        data.words[thread() * VARIABLES + at] = variable.value


def run_in_place(device, kernel, data, **options):
    with (driver := device.library.driver).session():
        pointer = driver.allocate(data.nbytes)._replace(nbytes=data.nbytes)
        driver.upload(pointer, data)
        device.library.plan([kernel.in_groups(1, THREADS, data=pointer, **options)])()
        driver.download(data, pointer)


@pytest.mark.parametrize("seed", range(8))
def test_variables_loops_and_branches_mean_what_they_do_in_python(device, seed):
    data, expected = np.random.default_rng(seed).integers(0, 2**32, (THREADS, VARIABLES), np.uint32), []
    for values in data.tolist():
        run(random_block(random.Random(seed), 0), variables := [*map(Plain, values)], values, staged=False)
        expected.append([variable.value for variable in variables])
    assert expected != data.tolist()
    run_in_place(device, program, data, seed=seed)
    assert data.tolist() == expected


@kernel
def hadamard(data: Buffer):
    columns, row = [thread(), thread() + THREADS], shared("row", 8 * THREADS).floats
    values = [data.floats[column] for column in columns]
    for step in range(THREADS.bit_length()):
        barrier()
        for column, x in zip(columns, values, strict=True):
            row[column] = x
        barrier()
        for at, column in enumerate(columns):
            other = row[column ^ 1 << step]
            values[at] = where((column & 1 << step).equals(0), values[at] + other, other - values[at])
    for column, x in zip(columns, values, strict=True):
        data.floats[column] = x


def test_comparisons_keep_their_values_across_barriers(device):
    """PoCL 3's vectorizer loses these."""
    data = np.random.default_rng(0).integers(-99, 99, 2 * THREADS).astype(np.float32)
    expected = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * THREADS.bit_length()) @ data
    run_in_place(device, hadamard, data)
    assert data.tolist() == expected.tolist()
