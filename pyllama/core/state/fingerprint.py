"""Tells most models apart without reading all their weights. Saved state holds the result, so the recipe is frozen."""

import hashlib
import json
from weakref import WeakKeyDictionary

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.model import Model

_READ_WHOLE = 64 << 10  # bytes; a larger tensor is sampled at its start, middle and end
_SAMPLE = 4 << 10

_known: WeakKeyDictionary[Architecture, str] = WeakKeyDictionary()  # each model has its own


def fingerprint(model: Model) -> str:
    """Of the architecture's keys and a sample of every tensor, as a file holds it. Training changes them all over."""
    if model.architecture not in _known:
        _known[model.architecture] = _digest(model)
    return _known[model.architecture]


def _digest(model: Model) -> str:
    name = model.architecture.name
    apart = (f"{name}.rope.", f"{name}.context_length")  # a context may set its own
    keys = {
        key: np.asarray(value).tolist()
        for key, value in model.metadata.items()
        if key.startswith((f"{name}.", "prism.hadamard.")) and not key.startswith(apart)
    }
    tensors = sorted(model.tensors.items())
    outline = [name, keys, [[label, int(tensor.type), tensor.shape] for label, tensor in tensors]]
    digest = hashlib.sha256(json.dumps(outline, sort_keys=True).encode())
    for _, tensor in tensors:
        size = tensor.nbytes if tensor.nbytes <= _READ_WHOLE else _SAMPLE
        for start in sorted({0, (tensor.nbytes - size) // 2, tensor.nbytes - size}):
            digest.update(tensor.storage.read(start, start + size).data)
        if file := tensor.storage.mapped_file:
            file.check()
    return digest.hexdigest()
