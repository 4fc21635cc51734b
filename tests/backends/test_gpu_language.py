"""What the kernel language prints. tests/gpu/test_language.py runs it."""

import re

import numpy as np
import pytest

from pyllama.backends.cuda.renderer import CudaRenderer, features_of
from pyllama.backends.gpu.language import Buffer, Early, Features, Int, item, kernel, shared, when
from pyllama.backends.gpu.language.kernel import bundled, trace
from pyllama.ggml import constant, placeholder

X = placeholder((64,))


def printed(step, architecture=80):
    """The kernel's statements, without their comments."""
    lines = CudaRenderer(trace(step.unit, features_of(architecture))).source().splitlines()
    start = next(at for at, line in enumerate(lines) if "threadIdx.x" in line)
    return [re.sub(r"\s*//.*", "", line).strip() for line in lines[start + 1 : -1]]


@kernel
def scaled(weights: Early, x: Buffer, bias: Buffer | None, count: Int, factor: int):
    weight, _unused = weights.words[item()], x.words[0] * 3
    with when(item() < count):
        value = (x.words[item() + 0] + weight) * factor
        x.words[item()] = value + bias.words[item() % 8] if bias else value


def call(weights=X, **changes):
    return scaled.for_each(64, 64, **{"weights": weights, "x": X, "bias": None, "factor": 1} | changes)


def test_what_is_known_is_folded_and_what_is_unused_is_left_out():
    assert printed(call()) == [
        "const int v0 = (group_id * 64) + thread_id;",
        "const u32 v1 = ((u32 *)weights)[v0];",
        "if (v0 < count) {",
        "const u32 v2 = ((u32 *)x)[v0];",
        "((u32 *)x)[v0] = (v2 + v1);",
        "}",
    ]


def test_a_kernel_is_compiled_for_its_constants_and_operands_but_not_its_scalars():
    assert call().unit == scaled.for_each(1000, 64, weights=X, x=X, bias=None, factor=1).unit
    assert len({call().unit, call(factor=2).unit, call(bias=X).unit}) == 3
    assert call(bias=X).arguments == [X, X, X, 64]


def test_only_inputs_and_weights_that_cannot_change_are_read_before_the_last_kernel_has_ended():
    def order(weights):
        return re.findall(r"griddepcontrol\.wait|\(u32 \*\)weights|if", "".join(printed(call(weights), 90)))

    values = np.ones(64, np.float32)
    assert order(constant(values)) == order(X + X) == ["griddepcontrol.wait", "(u32 *)weights", "if"]
    values.flags.writeable = False
    assert order(constant(values)) == order(X) == ["(u32 *)weights", "griddepcontrol.wait", "if"]


def test_each_part_of_a_bundle_has_its_own_groups_and_waits():
    whole = bundled([call(), scaled.for_each(130, 64, weights=X, x=X, bias=None, factor=2)])
    assert (whole.groups, whole.arguments) == (4, [1, X, X, 64, X, X, 130])
    text = "\n".join(printed(whole, 90))
    assert text.count("griddepcontrol.wait") == 2
    assert "(group_id - a_stop) * 64" in text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x.floats[0] + x.ints[0], "type I32 is used as"),
        (lambda x: x.ints[0] * 0.5, "0.5 is used as I32"),
        (lambda x: 1 if x.ints[0] < 2 else 0, "cannot steer Python"),
        (lambda x: shared("large", 20_000), "20000 bytes of shared memory"),
    ],
)
def test_mistakes_are_found_as_a_kernel_is_traced(body, message):
    @kernel
    def mistaken(x: Buffer):
        body(x)

    with pytest.raises(TypeError, match=message):
        trace(mistaken.in_groups(1, 64, x=X).unit, Features())


def test_a_call_names_every_parameter():
    with pytest.raises(TypeError, match="scaled takes"):
        scaled.for_each(1, 64, x=X)
