"""The hashes of n-grams. There is too little work to share, so one task does it all."""

import operator
from itertools import accumulate

from pyllama.backends.cpu.kernels.common import state_of
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.values import F32, I32, I64, Value, constant, load, store, where
from pyllama.backends.cpu.specs import NgramSpec


@staged
def hash_token(
    spec: NgramSpec, token: Value, ids: Value, states: Value, source: Value, target: Value, out: Value
) -> None:
    heads, kept = len(spec.sizes), len(spec.multipliers) - 1
    row, latest = 4 * heads, load(ids + 4 * token, I32).to(I64)
    before, after = (state_of(states, constant(kept * row, I64), state_ids, token) for state_ids in (source, target))
    forgets = latest.equals(spec.separator if spec.resets else -1)
    for head, (size, offset) in enumerate(zip(spec.sizes, spec.offsets, strict=True)):
        window = [(latest - spec.separator).to(F32), *(load(before + row * at + 4 * head, F32) for at in range(kept))]
        for at in range(kept):
            store(after + row * at + 4 * head, where(forgets, 0.0, window[at]))
        products = map(operator.mul, [one.to(I64) + spec.separator for one in window], spec.multipliers)
        mixed = [*accumulate(products, operator.xor)][head // (heads // kept) + 1]
        store(out + row * token + 4 * head, (mixed % size + offset).to(I32))


@kernel
def ngram_hash(task: int, _: int, ids: int, states: int, source: int, target: int, tokens: int, out: int) -> None:
    for token in range(tokens):
        hash_token(token, ids, states, source, target, out)
