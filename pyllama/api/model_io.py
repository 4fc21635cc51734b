"""Models from elsewhere than a named file, and models written back to one."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pyllama.api.handles import unwrap
from pyllama.api.model import llama_model, llama_model_load_from_file, model_handle
from pyllama.core.loading.layout import GivenContents
from pyllama.errors import ArgumentError, ModelFileError
from pyllama.files import StrPath
from pyllama.ggml import constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf
from pyllama.ggml.tensor import index_constant
from pyllama.ggml.types import Floats
from pyllama.models import find_architecture
from pyllama.runtime.model import open_contents
from pyllama.runtime.params import checked_path, llama_model_params, require_type


@dataclass(frozen=True, slots=True)
class ggml_tensor:
    """A weight for llama_model_init_from_user's callback to fill. `data` is in NumPy's axis order."""

    name: str
    data: Floats


def llama_model_init_from_user(
    metadata: Mapping[str, Any],
    set_tensor_data: Callable[[ggml_tensor, Any], None],
    set_tensor_data_ud: Any,
    params: llama_model_params,
) -> llama_model:
    """A model from GGUF keys. The callback writes each weight that the architecture requires, in float32."""
    require_type(metadata, Mapping, "mapping of GGUF keys")
    given = GivenContents(Metadata(metadata), dict(metadata), {})
    for spec in find_architecture(given.metadata.string("general.architecture"))(given.metadata).tensor_specs():
        if spec.required:
            data = np.zeros(spec.shape, np.float32)
            set_tensor_data(ggml_tensor(spec.name, data), set_tensor_data_ud)
            given.tensors[spec.name] = constant(data.copy(), name=spec.name)  # the callback may have kept its own
    return model_handle(open_contents(given, params))


def llama_model_load_from_file_ptr(file: BinaryIO, params: llama_model_params) -> llama_model:
    """From a binary file object, from where it stands. It is copied to a temporary file, and then read to memory."""
    require_type(params, llama_model_params)
    if not hasattr(file, "readinto"):
        raise ArgumentError(f"expected a file that is open for reading bytes, but got {file!r:.80}")
    with tempfile.TemporaryDirectory(prefix="pyllama-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "stream.gguf")
        try:
            with path.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        except (OSError, ValueError) as error:
            raise ModelFileError(f"cannot copy {file!r:.80}: {error}") from error
        return llama_model_load_from_file(path, replace(params, use_mmap=False))


def llama_model_save_to_file(model: llama_model, path_model: StrPath | bytes) -> None:
    """Write one GGUF file, with any keys that were overridden. Of an Ollama file it is the text model, as mended."""
    loaded, target = unwrap(model, llama_model), Path(checked_path(path_model))
    tensors = {**loaded.tensors, **loaded.unread}
    for spec in loaded.architecture.tensor_specs() if tensors else ():
        if spec.limit and spec.name in tensors:  # loading made floats of these indices
            tensors[spec.name] = index_constant(tensors[spec.name].numpy(), spec.limit)
    write_gguf(target, loaded.typed_keys, [PlannedTensor.copy_of(tensor, name) for name, tensor in tensors.items()])
