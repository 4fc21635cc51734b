import numpy as np
import pytest

from pyllama.errors import ModelFileError
from pyllama.ggml import GgufFile
from tests.support import architectures, engine, packed
from tests.support.architectures import TOKENS

DOWN = "model.layers.1.mlp.experts.down_proj"
UP_SCALE = "model.layers.0.mlp.up_proj.weight_scale"


@pytest.mark.parametrize("method", packed.METHODS)
def test_a_quantized_checkpoint_keeps_every_value(tmp_path, method):
    own, twin = (GgufFile(architectures.converted(folder)).tensors for folder in packed.write_twins(tmp_path, method))
    assert own.keys() == twin.keys()
    for name, tensor in own.items():
        np.testing.assert_array_equal(tensor.numpy(), twin[name].numpy(), name)


def test_mxfp4_experts_stay_so_whatever_the_others_become(tmp_path):
    own, twin = packed.write_twins(tmp_path, "mxfp4")
    path = architectures.converted(own, "Q8_0")
    types = {name: tensor.type.name for name, tensor in GgufFile(path).tensors.items()}
    assert {types[name] for name in types if name.endswith("_exps.weight")} == {"MXFP4"}
    assert (types["blk.0.attn_q.weight"], types["blk.0.ffn_up_exps.bias"]) == ("Q8_0", "F32")
    logits = (engine.logits_of(one, TOKENS[:20]) for one in (path, architectures.converted(twin)))
    assert np.median([engine.relative_error(*pair) for pair in zip(*logits, strict=True)]) < 0.05


@pytest.mark.parametrize(
    ("method", "edit", "message"),
    [
        ("mxfp4", lambda tensors: tensors.pop(f"{DOWN}_scales"), "needs the tensor .*down_proj_scales"),
        ("mxfp4", lambda tensors: tensors.update({f"{DOWN}_scales": np.ones((5, 64, 3))}), "a byte for its scale"),
        ("bitlinear", lambda tensors: tensors.pop(UP_SCALE), "needs the tensor .*up_proj.weight_scale"),
        ("bitlinear", lambda tensors: tensors.update({UP_SCALE: np.zeros(1)}), "weight_scale is 0.0"),
        ("fp8", lambda t: t.update({"model.layers.0.mlp.up_proj.weight_scale_inv": np.ones(())}), r"shape \(5, 3\)"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, method, edit, message):
    with pytest.raises(ModelFileError, match=message):
        architectures.converted(packed.write_twins(tmp_path, method, edit)[0])
