"""Quantizing model files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pyllama.errors import ArgumentError
from pyllama.files import StrPath, output_path
from pyllama.ggml.types import Floats
from pyllama.runtime import constants as c
from pyllama.runtime.params import check_params, checked_path, llama_model_kv_override, override_values, require_type

log = logging.getLogger(__name__)


@dataclass(slots=True)
class llama_model_tensor_override:
    """Tensors whose name has a match for the regular expression get the ggml type."""

    pattern: str = ""
    type: int = c.GGML_TYPE_COUNT


@dataclass(slots=True)
class llama_model_imatrix_data:
    """The mean square activation of each column of the named tensor."""

    name: str = ""
    data: ArrayLike = ()


@dataclass(slots=True)
class llama_model_quantize_params:
    nthread: int = 0
    ftype: int = c.LLAMA_FTYPE_MOSTLY_Q8_0
    output_tensor_type: int = c.GGML_TYPE_COUNT
    token_embedding_type: int = c.GGML_TYPE_COUNT
    allow_requantize: bool = False
    quantize_output_tensor: bool = True
    only_copy: bool = False
    pure: bool = False
    keep_split: bool = False
    dry_run: bool = False
    imatrix: Sequence[llama_model_imatrix_data] | None = None
    kv_overrides: Sequence[llama_model_kv_override] | None = None
    tt_overrides: Sequence[llama_model_tensor_override] | None = None
    prune_layers: Sequence[int] | None = None


def llama_model_quantize_default_params() -> llama_model_quantize_params:
    return llama_model_quantize_params()


def _is_unset(type: int) -> bool:
    return type == c.GGML_TYPE_COUNT and type is not c.GGML_TYPE_Q2_0


def _importance(entries: Sequence[llama_model_imatrix_data]) -> dict[str, Floats]:
    values = {}
    for entry in entries:
        require_type(entry, llama_model_imatrix_data)
        try:
            values[entry.name] = np.asarray(entry.data, np.float32).reshape(-1)
        except (TypeError, ValueError):
            raise ArgumentError(f"the importance of {entry.name} is not an array of numbers") from None
    return values


def llama_model_quantize(
    fname_inp: StrPath | bytes, fname_out: StrPath | bytes, params: llama_model_quantize_params
) -> int:
    """Returns 0. The input is a GGUF file, any shard of one, or a Hugging Face folder. A dry run logs its result."""
    from pyllama.convert.hf.converter import open_source  # these stay off the path of programs that only run models
    from pyllama.convert.quantize.choice import QuantizeOptions
    from pyllama.convert.quantize.quantizer import Quantization
    from pyllama.convert.quantize.recipes import parse_recipe, parse_tensor_type

    check_params(params, llama_model_quantize_params, {}, ())
    for override in params.tt_overrides or ():
        require_type(override, llama_model_tensor_override)
        require_type(override.pattern, str)
        if _is_unset(override.type):
            raise ArgumentError(f"the override of {override.pattern!r:.80} has no type; for Q2_0, give GGML_TYPE_Q2_0")
    for layer in params.prune_layers or ():
        require_type(layer, int)
    output, embedding = (
        None if _is_unset(type) else parse_tensor_type(type)
        for type in (params.output_tensor_type, params.token_embedding_type)
    )
    options = QuantizeOptions(
        None if params.only_copy else parse_recipe(params.ftype),
        pure=params.pure,
        allow_requantize=params.allow_requantize,
        leave_output=not params.quantize_output_tensor,
        output_type=output,
        embedding_type=embedding,
        tensor_types=[(given.pattern, parse_tensor_type(given.type)) for given in params.tt_overrides or ()],
        importance=_importance(params.imatrix or ()),
        overrides=override_values(params.kv_overrides or ()),
        pruned_layers=set(params.prune_layers or ()),
        keep_split=params.keep_split,
        threads=params.nthread,
    )
    quantization = Quantization(open_source(Path(checked_path(fname_inp))), options)
    if not params.dry_run:
        quantization.write(output_path(checked_path(fname_out)))
    elif reason := quantization.missing_importance():
        log.warning("%s", reason)
    log.info("%s", quantization.summary())
    return 0
