"""Tells whether two ranks have copies of one model, without reading all of it."""

import hashlib
from collections.abc import Mapping

from pyllama.ggml import Tensor

_SAMPLE = 4 << 10  # bytes, at each tensor's start, middle and end


def digest(tensors: Mapping[str, Tensor]) -> str:
    """The keys are left out: only rank 0 reads them."""
    found = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        found.update(repr((name, int(tensor.type), tensor.shape)).encode())
        rest = max(tensor.nbytes - _SAMPLE, 0)
        for start in sorted({0, rest // 2, rest}):
            found.update(tensor.storage.read(start, min(start + _SAMPLE, tensor.nbytes)).data)
        tensor.storage.release()
    return found.hexdigest()
