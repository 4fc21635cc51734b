import numpy as np
import pytest
from pyllama_tools.convert import main as convert

from pyllama.errors import ModelFileError
from pyllama.ggml import GgufFile
from tests.support import architectures, engine, packed
from tests.support.architectures import TOKENS

DOWN = "model.layers.1.mlp.experts.down_proj"
UP = "model.layers.0.mlp.up_proj"
STACK = "model.llm.layers.0.mlp.experts.w2_weight"
UP_SCALE = f"{UP}.weight_scale"


@pytest.mark.parametrize("method", packed.METHODS)
def test_a_quantized_checkpoint_keeps_every_value(tmp_path, method):
    own, twin = (packed.values(architectures.converted(folder)) for folder in packed.write_twins(tmp_path, method))
    assert own.keys() == twin.keys()
    for name, values in own.items():
        np.testing.assert_array_equal(values, twin[name], name)


@pytest.mark.parametrize(
    ("method", "type", "flags"), [("nvfp4", "NVFP4", ["--outtype", "f32"]), ("fp8-tensor", "F8_E4M3", [])]
)
def test_codes_that_ggml_has_are_kept_beside_their_scales(tmp_path, method, type, flags):
    (own, twin), path = packed.write_twins(tmp_path, method), tmp_path / "own.gguf"
    assert convert([str(own), "-o", str(path), *flags]) == 0
    tensors, floats = GgufFile(path).tensors, architectures.converted(twin)
    for name in ("blk.0.attn_q", "blk.1.ffn_up_exps"):
        assert tensors[f"{name}.weight"].type.name == type
        assert f"{name}.scale" in tensors
        np.testing.assert_array_equal(packed.values(path)[f"{name}.weight"], packed.values(floats)[f"{name}.weight"])
    logits = (engine.logits_of(one, TOKENS[:20]) for one in (path, floats))
    assert np.median([engine.relative_error(*pair) for pair in zip(*logits, strict=True)]) < 0.05


def test_fp8_takes_the_type_that_is_asked_for(tmp_path):
    path = architectures.converted(packed.write_twins(tmp_path, "fp8-tensor")[0], "Q8_0")
    assert GgufFile(path).tensors["blk.0.attn_q.weight"].type.name == "Q8_0"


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
        ("nvfp4-and-mxfp8", lambda t: t.pop(f"{STACK}_outer_scale_denominator"), "needs the tensor .*denominator"),
        ("nvfp4-and-mxfp8", lambda t: t.update({f"{STACK}_amax": np.ones(4)}), r"_amax, with shape \(5,\)"),
        ("bitlinear", lambda tensors: tensors.pop(UP_SCALE), "needs the tensor .*up_proj.weight_scale"),
        ("bitlinear", lambda tensors: tensors.update({UP_SCALE: np.zeros(1)}), "weight_scale is 0.0"),
        ("gptq", lambda t: t.update({f"{UP}.g_idx": t[f"{UP}.g_idx"] + 1}), "g_idx names a group outside the 4"),
        ("gptq", lambda t: t.pop(f"{UP}.qzeros"), "needs the tensor .*qzeros"),
        ("pack-quantized", lambda t: t.update({f"{UP}.weight_shape": np.int64([96, 2**40])}), "does not fit"),
        ("nvfp4-packed", lambda t: t.update({f"{UP}.weight_global_scale": np.zeros(1)}), "global_scale is 0.0"),
        ("fp8-rows", lambda t: t.update({UP_SCALE: np.ones(7)}), "needs the tensor .*weight_scale"),
        ("fp8", lambda t: t.update({"model.layers.0.mlp.up_proj.weight_scale_inv": np.ones(())}), r"shape \(5, 3\)"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, method, edit, message):
    with pytest.raises(ModelFileError, match=message):
        architectures.converted(packed.write_twins(tmp_path, method, edit)[0])
