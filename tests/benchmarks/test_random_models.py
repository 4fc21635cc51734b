from collections import Counter

import gguf
import numpy as np
import pytest

from benchmarks.gpu.models import MODELS, random_weights
from pyllama.api.context import core_context
from pyllama.ggml import GgmlType
from tests.support import engine


def loaded(model, folder):
    model.write(model.path(folder))
    return engine.load(model.path(folder))


# As llama.cpp's llama-bench gives them for the published models' files.
@pytest.mark.parametrize(
    ("name", "gibibytes", "billions"),
    [("7B", 3.56, 6.74), ("8B", 4.58, 8.03), ("30B-A3B", 17.28, 30.53), ("1B", 2.3, 1.24)],
)
def test_sizes_are_those_of_the_published_models(name, gibibytes, billions):
    tensors = MODELS[name].tensors()
    assert round(sum(tensor.nbytes for tensor in tensors) / 2**30, 2) == gibibytes
    assert round(sum(np.prod(tensor.shape) for tensor in tensors) / 1e9, 2) == billions


def test_types_are_those_that_llama_cpp_lists_for_the_published_file():
    assert Counter(one.type.name for one in MODELS["30B-A3B"].tensors()) == {"F32": 241, "Q4_K": 289, "Q6_K": 49}


@pytest.mark.parametrize("name", ["F16", "Q4_0", "Q4_K", "Q6_K"])
def test_weights_have_the_spread_that_was_asked_for_and_no_rows_repeat(name):
    type, rows = GgmlType[name], 20_000  # which for F16 and Q4_0 is more than one period
    data = np.concatenate([*random_weights("a", type, rows * 512, 0.02)]).reshape(rows, -1)
    values = gguf.dequantize(data[:2000], gguf.GGMLQuantizationType[name])
    assert values.std() == pytest.approx(0.02, rel=0.03)
    assert abs(values.mean()) < 2e-4
    assert len({row.tobytes() for row in data}) == rows


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_of_a_usual_size(tmp_path, name):
    logits = engine.decode_all(engine.context(loaded(MODELS[name].tiny(), tmp_path)), [*range(3, 40)])
    assert 0.7 < logits.std() < 1.5


def test_tokens_still_go_to_every_expert_after_many_layers(tmp_path):
    model = MODELS["30B-A3B"].tiny()
    ctx = engine.context(loaded(model._replace(config=model.config | {"num_hidden_layers": 24}), tmp_path))
    sums = core_context(ctx).sum_activations(lambda name: name == "blk.23.ffn_down_exps.weight")
    engine.decode_all(ctx, [*range(3, 203)])
    [(_, counts)] = sums.take().values()
    assert counts.sum() == 400
    assert 15 < counts.min() <= counts.max() < 100  # 50 each would be even
