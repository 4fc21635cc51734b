"""Products of 16 by 16 tiles in shared memory, by 32 neighbouring threads, with any matrix instructions.

A fragment is 32 bytes from each of 16 lines. Its product with another has the dot product of each pair of lines.
A thread holds eight of those, where a tensor core leaves them; without one, it computes the same eight by itself.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pyllama.backends.gpu.language.features import Element
from pyllama.backends.gpu.language.functions import dot_bytes
from pyllama.backends.gpu.language.memory import Buffer
from pyllama.backends.gpu.language.routine import F32, I32, QUAD, features
from pyllama.backends.gpu.language.values import Operand, Value, fma, literal, ordered, quad, thread

WARP, LINES, RESULTS = 32, 16, 8
FRAGMENT_QUADS = 2  # of a line
Side = Literal["left", "right"]


class Fragment(NamedTuple):
    element: Element
    lines: list[list[Value]]  # words: for matrix instructions one list of four, and otherwise those of each line needed


def left_line(result: Value | int) -> Value:
    """The left fragment's line in that one of a thread's results."""
    return thread() % WARP // 4 + result // 2 % 2 * 8


def right_line(result: Value | int) -> Value:
    """The right fragment's."""
    return thread() % 4 * 2 + (result // 4 * 8 + result % 2)


def for_results(side: Side, stage: Buffer, first: Operand, pitch: int) -> list[Value]:
    """For each of a thread's results, the quad at `first + line * pitch` for its line on that side."""
    lines = [*map(left_line if side == "left" else right_line, range(RESULTS))]
    quads = {line: stage.quads[first + line * pitch] for line in dict.fromkeys(lines)}
    return [quads[line] for line in lines]


def fragment(element: Element, side: Side, stage: Buffer, first: Operand, pitch: int) -> Fragment:
    """Line i starts at quad `first + i * pitch`. An odd pitch keeps the lines in different banks."""
    if element in features().matrix_elements:
        # A lane gives one line's address. The two registers of each right operand come out side by side.
        own = first + (thread() % 8 + thread() % WARP // LINES * 8) * pitch + thread() // 8 % 2
        own = first + thread() % LINES * pitch + thread() % WARP // LINES if side == "left" else own
        return Fragment(element, [ordered("load_matrices", QUAD, *stage.place(own, 16)).words])
    lines = [left_line(0), left_line(2)] if side == "left" else [right_line(result) for result in (0, 1, 4, 5)]
    quads = [[stage.quads[first + line * pitch + at] for at in range(FRAGMENT_QUADS)] for line in lines]
    return Fragment(element, [low.words + high.words for low, high in quads])


def transposed_fragment(element: Element, stage: Buffer, first: Operand, pitch: int) -> Fragment:
    """A right fragment of floats whose lines lie side by side: element j of them all is at quad `first + j * pitch`."""
    if element in features().matrix_elements:
        own = first + thread() % LINES * pitch + thread() % WARP // LINES
        return Fragment(element, [ordered("load_transposed_matrices", QUAD, *stage.place(own, 16)).words])
    own = 2 * first + thread() % 4
    pairs = [[stage.pieces(8)[own + (2 * j * pitch + 4 * half)].words for j in range(8)] for half in range(2)]
    return Fragment(element, [[pair[which] for pair in half] for half in pairs for which in range(2)])


def left_fragment(element: Element, words: Value) -> Fragment:
    """From a quad of a thread's eight results as 16-bit floats, which lie where matrix instructions want them."""
    return Fragment(element, [words.words])


def multiply(
    left: Fragment, right: Fragment, totals: Sequence[Operand] = (0,) * RESULTS, half: int | None = None
) -> list[Value]:
    """`totals` plus the products: I32 for signed bytes, and otherwise F32. Bytes can be limited to `half` of a line."""
    type = I32 if left.element == "s8" else F32
    results = [literal(total, type) for total in totals]
    if left.element not in features().matrix_elements:
        words = slice(None) if half is None else slice(4 * half, 4 * half + 4)
        for at in range(RESULTS):
            for x, y in zip(left.lines[at // 2 % 2][words], right.lines[at // 4 * 2 + at % 2][words], strict=True):
                results[at] = (
                    dot_bytes(x, y, results[at]) if type == I32 else fma(x.view(F32), y.view(F32), results[at])
                )
        return results
    [a], [b] = left.lines, right.lines
    for tile in range(2):
        own = slice(4 * tile, 4 * tile + 4)
        if half is None:
            step = ordered(f"multiply_{left.element}", QUAD, quad(results[own]), quad(a), b[2 * tile], b[2 * tile + 1])
        else:
            step = ordered("multiply_half_s8", QUAD, quad(results[own]), *a[2 * half :][:2], b[2 * tile + half])
        results[own] = [word.view(type) for word in step.words]
    return results
