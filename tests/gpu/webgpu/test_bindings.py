from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.backends.webgpu.bindings import BindingLimits, bindings_of


class Allocation:
    nbytes = 4096


ALLOCATIONS = [Allocation() for _ in range(3)]
POINTERS = st.builds(Pointer, st.sampled_from(ALLOCATIONS), st.integers(0, 3000), st.integers(0, 1000))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(POINTERS, st.booleans()), max_size=12), st.integers(3, 8))
def test_bindings_keep_webgpus_rules_and_hold_every_operand(operands, count):
    pointers, written = [one for one, _ in operands], [at for at, (_, writes) in enumerate(operands) if writes]
    bindings = bindings_of(pointers, written, BindingLimits(count, 4096, 256))
    assert len(bindings) <= count
    assert sorted(at for binding in bindings for at in binding.operands) == [*range(len(pointers))]
    for binding in bindings:
        assert binding.start % 256 == binding.stop % 16 == 0
        for at in binding.operands:
            allocation, offset, nbytes = pointers[at]
            assert allocation is binding.allocation
            assert binding.start <= offset < (offset + nbytes if nbytes else 4096) <= binding.stop <= 4096
            assert binding.is_writable or at not in written
    for one, other in combinations(bindings, 2):
        if one.allocation is other.allocation:
            assert one.is_writable == other.is_writable
            assert not one.is_writable or one.stop <= other.start or other.stop <= one.start
