"""Reads the JSON files of a Hugging Face folder."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pyllama.errors import ModelFileError
from pyllama.files import read_text
from pyllama.ggml.gguf.metadata import Metadata

_MAX_LEVELS = 64
# A text_config leaves out what is usual for its model_type, and those of LLaVA and Pixtral leave out sizes.
_SIZES_OF_7B = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_NESTED_DEFAULTS = {
    "llama": _SIZES_OF_7B | {"intermediate_size": 11008},
    "mistral": _SIZES_OF_7B | {"intermediate_size": 14336, "num_key_value_heads": 8},
}

# By model_type, what transformers assumes and no tensor's shape would contradict, where families share an architecture.
_MISTRAL = {"sliding_window": 4096, "max_position_embeddings": 131072}
_TYPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 262144},
    "mixtral": {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072},
    "deepseek_v3": {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "max_position_embeddings": 4096},
    "glm4_moe_lite": {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5, "max_position_embeddings": 202752},
}


def _nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_LEVELS + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
    return True


def parse_json(path: Path, parse_float: Callable[[str], float] = float) -> Any:
    text = read_text(path)
    try:
        if not _nests_too_deeply(value := json.loads(text, parse_float=parse_float)):
            return value
    except ValueError as error:  # also of an integer with thousands of digits
        raise ModelFileError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        pass
    raise ModelFileError(f"{path} is nested too deeply: the limit is {_MAX_LEVELS} levels")


def read_json(path: Path, parse_float: Callable[[str], float] = float) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    value = parse_json(path, parse_float) if path.exists() else {}
    if not isinstance(value, dict):
        raise ModelFileError(f"{path} must hold a JSON object")
    return value


def _whole_if_it_is(text: str) -> float:
    """Scripts that multiply a context length leave it as 8192.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**32 else number


def read_config(path: Path, defaults: Mapping[str, Any] | None = None) -> Metadata:
    """A null removes a key, and its default. Of a model with several parts, this is the language model's."""
    if not path.is_file():
        if path.with_name("adapter_config.json").is_file():
            raise ModelFileError(f"{path.parent} is an adapter, not a model; convert it with llama-convert, for --lora")
        raise ModelFileError(f"{path.parent} is not a Hugging Face model folder: it has no {path.name}")
    outer = read_json(path, _whole_if_it_is)
    nested = (outer[key] for key in ("text_config", "llm_config") if isinstance(outer.get(key), dict))
    inner: dict[str, Any] = next(nested, {})
    if inner is outer.get("llm_config"):  # InternVL's language model is a whole one, which ties or does not
        outer.pop("tie_word_embeddings", None)
    whole = dict(defaults or {}) | _TYPE_DEFAULTS.get(str((outer | inner).get("model_type")), {})
    whole |= _NESTED_DEFAULTS.get(str(inner.get("model_type")), {}) | outer | inner
    whole |= {key: outer[key] for key in ("architectures", "tie_word_embeddings") if key in outer}
    return Metadata({key: value for key, value in whole.items() if value is not None})
