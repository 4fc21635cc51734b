"""Recurrent layers have small matrices and vectors of several axes, which quantizing must treat as llama.cpp does."""

import pytest

from pyllama.convert.quantize.choice import QuantizeOptions, choose_types
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.source import SourceModel
from tests.conformance import oracles
from tests.support import architectures
from tests.support.architectures import recurrent


@pytest.mark.parametrize("name", recurrent.CASES)
def test_each_tensor_gets_llama_quantizes_type(tmp_path, name):
    path = architectures.converted(
        architectures.write_checkpoint(tmp_path / name, name, architectures.recorded(name)[0])
    )
    source = SourceModel.from_gguf(path)
    for recipe in ("Q3_K_M", "Q4_K_M"):
        choices = choose_types(source, source.keys[source.model_key("block_count")], QuantizeOptions(RECIPES[recipe]))
        theirs, _ = oracles.llama_cpp_types(["--dry-run", path, recipe])
        assert {choice.entry.name: choice.type.name for choice in choices} == theirs
