from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.core.memory.pages import PageTable
from pyllama.ggml.ops.attention_ops import PAGE_CELLS

N_CELLS, N_SEQUENCES = 400, 3
sequences, bounds = st.integers(0, N_SEQUENCES - 1), st.integers(-1, 220) | st.just(-1)
operations = st.one_of(
    st.tuples(st.just("append"), sequences, st.integers(1, 150)),
    st.tuples(st.just("remove"), sequences, bounds, bounds),
    st.tuples(st.just("copy"), sequences, sequences, bounds, bounds),
)


def within(cell, start, stop):
    return cell[0] >= start and (stop < 0 or cell[0] < stop)


@settings(max_examples=200)
@given(st.lists(operations, max_size=25))
def test_every_sequence_finds_its_own_cells_whatever_is_shared(script):
    memory, sizes, expected, serial = {}, [], [[] for _ in range(N_SEQUENCES)], 0

    def resize(n_pages, kept):
        sizes.append(n_pages)

    def fill_page(page, cell_ids):
        assert page < sizes[-1]
        memory.update({page * PAGE_CELLS + at: memory[cell_id] for at, cell_id in enumerate(cell_ids)})

    table = PageTable(N_CELLS, N_SEQUENCES, SimpleNamespace(resize=resize, fill_page=fill_page))
    for kind, sequence, *arguments in script:
        own = expected[sequence]
        if kind == "append":
            has_free_cells = len(set().union(*expected)) + arguments[0] <= N_CELLS
            assert table.has_free_cells(arguments[0]) == has_free_cells
            for _ in range(arguments[0] * has_free_cells):
                cell = (own[-1][0] + 1 if own else 0, serial := serial + 1)
                memory[table.append(sequence, cell[0])] = cell
                own.append(cell)
        elif kind == "remove":
            table.remove(sequence, *arguments)
            own[:] = [cell for cell in own if not within(cell, *arguments)]
        else:
            other, *span = arguments
            table.copy(sequence, other, *span)
            expected[other] = sorted({*expected[other], *(cell for cell in own if within(cell, *span))})
        for index, cells in enumerate(expected):
            cell_ids = [page * PAGE_CELLS + at for page in table.pages(index) for at in range(PAGE_CELLS)]
            assert [memory[cell_id] for cell_id in cell_ids[: table.length(index)]] == cells

    for index in range(N_SEQUENCES):
        table.truncate(index, 0)
    assert [table.append(0, at) for at in range(N_CELLS)] == list(range(N_CELLS))  # no page has leaked
