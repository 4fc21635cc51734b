"""A model's quick fingerprint, and the digest of all of it. Saved state holds both, so their recipes are frozen.

Reading every weight is slow, so the weights' part is kept in the cache folder, under the stamps of the model's files.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from pyllama import progress
from pyllama.core.architecture import Architecture
from pyllama.core.model import Model
from pyllama.errors import ModelFileError
from pyllama.files import cache_folder
from pyllama.files.cache import read_sealed, try_write_sealed
from pyllama.files.watched import FileStamp
from pyllama.ggml import GgufFile, Tensor

log = logging.getLogger(__name__)

_READ_WHOLE = 64 << 10  # bytes; the fingerprint samples a larger tensor at its start, middle and end
_SAMPLE = 4 << 10
_PIECE_BYTES = 4 << 20
_QUIET_BYTES = 256 << 20  # a smaller model is read too quickly to report on
_DESCRIPTIVE_KEYS = ("general.", "quantize.", "split.", "tokenizer.")  # state holds token ids, not their text

_known: WeakKeyDictionary[Architecture, bytes] = WeakKeyDictionary()  # each model has its own
_fingerprints: WeakKeyDictionary[Architecture, str] = WeakKeyDictionary()


def fingerprint(model: Model) -> str:
    """Tells most models apart without reading all their weights.

    It is of the architecture's keys and a sample of every tensor, as a file holds it. Training changes them all over.
    """
    if model.architecture not in _fingerprints:
        _fingerprints[model.architecture] = _sampled_digest(model)
    return _fingerprints[model.architecture]


def _sampled_digest(model: Model) -> str:
    name = model.architecture.name
    apart = (f"{name}.rope.", f"{name}.context_length")  # a context may set its own
    keys = {
        key: np.asarray(value).tolist()
        for key, value in model.stored_keys.items()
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


def model_digest(model: Model) -> bytes:
    """Hash a model. Two agree only if they compute the same cells, however their files are named, split or loaded."""
    if model.architecture not in _known:
        stored = model.stored_keys.items()
        keys = {key: np.asarray(value).tolist() for key, value in stored if not key.startswith(_DESCRIPTIVE_KEYS)}
        outline = json.dumps(keys, sort_keys=True).encode()
        _known[model.architecture] = hashlib.sha256(outline + _remembered_weights_digest(model)).digest()
    return _known[model.architecture]


def _remembered_weights_digest(model: Model) -> bytes:
    stamps = list(model.files.values())
    if not stamps or not all(stamps):
        return _weights_digest(model)
    path = cache_folder() / "digests" / hashlib.sha256(json.dumps([fingerprint(model), stamps]).encode()).hexdigest()
    if (digest := read_sealed(path)) is not None:
        return digest
    digest = _weights_digest(model)
    if fault := try_write_sealed(path, digest):
        log.info("%s, so the model is read whole at every start that uses saved state", fault)
    return digest


def _tensors_in_files(model: Model) -> Mapping[str, Tensor]:
    """Those of the files that are still as they were loaded. They are quicker to read than panels, or a device."""
    tensors: dict[str, Tensor] = {}
    for path, stamp in model.files.items():
        with suppress(OSError, ModelFileError):
            if FileStamp.of(path.stat()) == stamp and (file := GgufFile(path, use_mmap=False)).source.stamp == stamp:
                tensors |= file.tensors
    return tensors


def _weights_digest(model: Model) -> bytes:
    in_files, digest, done = _tensors_in_files(model), hashlib.sha256(), 0
    for name, tensor in sorted(model.tensors.items()):
        source = in_files.get(name, tensor)
        storage = (source if source.type == tensor.type else tensor).storage  # vectors are widened at load
        for start in range(0, tensor.nbytes, _PIECE_BYTES):
            digest.update(storage.read(start, min(start + _PIECE_BYTES, tensor.nbytes)).data)
        storage.release()
        done += tensor.nbytes
        if model.nbytes > _QUIET_BYTES:
            progress.report("Reading the model once, to tie saved state to it", done, model.nbytes)
    return digest.digest()
