"""The digest of all of a model's weights and keys. Saved state holds the result, so the recipe is frozen.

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
from pyllama.core.state.fingerprint import fingerprint
from pyllama.errors import ModelFileError
from pyllama.files import cache_folder
from pyllama.files.cache import read_sealed, try_write_sealed
from pyllama.files.watched import FileStamp
from pyllama.ggml import GgufFile, Tensor

log = logging.getLogger(__name__)

_PIECE_BYTES = 4 << 20
_QUIET_BYTES = 256 << 20  # a smaller model is read too quickly to report on
_DESCRIPTIVE_KEYS = ("general.", "quantize.", "split.", "tokenizer.")  # state holds token ids, not their text

_known: WeakKeyDictionary[Architecture, bytes] = WeakKeyDictionary()  # each model has its own


def model_digest(model: Model) -> bytes:
    """The same for two models only if they compute the same cells, however their files are named, split or loaded."""
    if model.architecture not in _known:
        keys = {k: np.asarray(v).tolist() for k, v in model.metadata.items() if not k.startswith(_DESCRIPTIVE_KEYS)}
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
