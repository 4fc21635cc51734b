"""Kernels with a thread for each of `count` results."""

from pyllama.backends.activations import Activations
from pyllama.backends.gpu.language import (
    I32,
    Buffer,
    Float,
    Int,
    Value,
    fma,
    item,
    kernel,
    loop,
    maximum,
    minimum,
    otherwise,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import exp, sqrt
from pyllama.ggml.ops import Activation

_activations = Activations(
    exp=lambda x: exp(where(x > 88.0, 88.0, x)),
    fma=fma,
    maximum=lambda x, low: where(x < low, low, x),
    where=where,
    sqrt=sqrt,
)


def activated(x: Value, function: Activation | None) -> Value:
    return _activations(x, function) if function else x


@kernel
def activate(x: Buffer, times: Buffer | None, out: Buffer, count: Int, function: Activation) -> None:
    with when(item() < count):
        y = activated(x.floats[item()], function)
        out.floats[item()] = y * times.floats[item()] if times else y


@kernel
def combine(x: Buffer, y: Buffer, out: Buffer, count: Int, repeats: Int, period: Int, multiplies: bool) -> None:
    """Element i meets `y[i // repeats % period]`, so y may be a whole tensor, a row or a column."""
    with when(item() < count):
        own, other = x.floats[item()], y.floats[item() // repeats % period]
        out.floats[item()] = own * other if multiplies else own + other


@kernel
def affine(x: Buffer, out: Buffer, count: Int, factor: Float, shift: Float, low: Float, high: Float) -> None:
    with when(item() < count):
        y = fma(x.floats[item()], factor, shift)
        out.floats[item()] = where(y < low, low, where(y > high, high, y))


@kernel
def take_columns(
    x: Buffer, y: Buffer, out: Buffer, count: Int, start: Int, width: Int, x_width: Int, y_width: Int
) -> None:
    """Columns `start` to `start + width` of x and y side by side."""
    row, column = item() // width, item() % width + start
    with when(item() < count):
        with when(column < x_width):
            out.words[item()] = x.words[row * x_width + column]
        with otherwise():
            out.words[item()] = y.words[row * y_width + column - x_width]


@kernel
def add_column_squares(sums: Buffer, x: Buffer, which: Buffer | None, rows: Int, count: Int) -> None:
    """A thread takes one column's rows in order."""
    with when(item() < count):
        for row in loop("row", 0, rows):
            value, at = x.floats[row * count + item()], which.ints[row] * count + item() if which else item()
            sums.floats[at] = fma(value, value, sums.floats[at])


@kernel
def to_indices(x: Buffer, out: Buffer, count: Int, limit: Int) -> None:
    with when(item() < count):
        value = x.floats[item()]
        # A shader may take NaN to be impossible, so the bounds are kept on the integer.
        whole = where(value > 0.0, minimum(value, 2.0**30), 0.0).to(I32)
        out.ints[item()] = minimum(maximum(whole, 0), limit - 1)
