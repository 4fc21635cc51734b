"""Files whose weights are rotated by a Hadamard transform."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import include_api as api
from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, Speculation
from pyllama.convert.quantize.choice import QuantizeOptions
from pyllama.convert.quantize.quantizer import Quantization
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.source import SourceModel
from pyllama.core.hadamard import read_rotations
from pyllama.ggml import GgufFile
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.runtime.model import open_mtp_layer
from tests.support import architectures, engine, mtp, rotated, tiny, tiny_adapters
from tests.support.architectures import EXACT
from tests.support.fake_device import FakeDevice
from tests.support.fuzzing import accepts, refusable
from tests.support.rotated import TOKENS


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return rotated.write(tmp_path_factory.mktemp("rotated"), "llama")


@pytest.mark.parametrize("name", rotated.CASES)
def test_the_logits_are_llama_cpps_and_those_of_the_plain_weights(tmp_path, name):
    logits = engine.logits_of(rotated.write(tmp_path, name), TOKENS, **EXACT)
    assert engine.relative_error(logits[-1], rotated.recorded(name)) < 2e-3
    assert engine.relative_error(logits, engine.logits_of(rotated.write_plain(tmp_path, name), TOKENS, **EXACT)) < 1e-4


@pytest.mark.parametrize("name", ["llama-wide", "qwen35", "qwen3moe"])
def test_a_quantized_copy_keeps_its_rotation_and_no_bit_depends_on_the_batch_or_the_device(tmp_path, name):
    path = tmp_path / "quantized.gguf"
    Quantization(SourceModel.from_gguf(rotated.write(tmp_path, name)), QuantizeOptions(RECIPES["Q8_0"])).write(path)
    model = engine.load(path, devices=[])
    at_once = engine.decode_all(engine.context(model, n_ctx=64), TOKENS)
    exact = engine.logits_of(rotated.write_plain(tmp_path, name), TOKENS, **EXACT)
    assert np.median(list(map(engine.relative_error, at_once, exact))) < 0.1  # a few tokens may change experts
    np.testing.assert_array_equal(engine.decode_all(engine.context(model, n_ctx=64, n_ubatch=1), TOKENS), at_once)

    ctx = engine.context(engine.load(path, devices=[FakeDevice("A")], n_gpu_layers=2), n_ctx=64)
    assert api.llama_decode(ctx, api.llama_batch_get_one(TOKENS)) == 0
    np.testing.assert_array_equal(api.llama_get_logits_ith(ctx, -1), at_once[-1])


@pytest.mark.parametrize("kind", [name for name, (base, _) in tiny_adapters.LORAS.items() if base == "llama"])
def test_an_adapter_acts_as_on_the_plain_weights(tmp_path, llama, kind):
    def adapted(path):
        ctx = engine.context(model := engine.load(path), **EXACT)
        api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, lora)], [1.0])
        return engine.decode_all(ctx, TOKENS)

    lora = tiny_adapters.lora_gguf(tmp_path, plain := rotated.write_plain(tmp_path, "llama"), kind)
    assert engine.relative_error(adapted(llama), adapted(plain)) < 1e-4


@pytest.mark.parametrize(("own", "drafter"), [("rotated", None), ("rotated", "plain"), ("plain", "rotated")])
def test_an_mtp_layer_drafts_as_llama_cpp_does_with_the_plain_weights(tmp_path, own, drafter):
    paths = {"plain": rotated.write_plain(tmp_path, "qwen35"), "rotated": rotated.write(tmp_path, "qwen35", mtp=True)}
    model = engine.load(paths[own])
    layer = open_mtp_layer(core_model(model), api.llama_model_default_params(), paths.get(drafter))
    loop = Engine(core_context(engine.context(model, **EXACT)), Speculation(4, mtp_layer=layer))
    mtp.read(loop, tiny.TOKENS[: mtp.READ])
    with np.load(mtp.RECORDING) as recorded:
        assert engine.relative_error(mtp.draft_logits(loop), recorded["qwen35"]) < 2e-3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"version": None}, "version is missing"),
        ({"version": 3}, "version is 3"),
        ({"version": 2}, "tied_output must be true"),
        ({"version": 2, "tied_output": True}, "there is no output.weight"),
        ({"transform": "fourier"}, "transform is 'fourier'"),
        ({"axis": "output"}, "axis is 'output'"),
        ({"block_size": 24}, "no power of two"),
        ({"block_size": 2**31}, "does not divide"),
        ({"sign_mode": "random"}, "sign_mode is 'random'"),
        ({"sign_widths": np.int32([96, 63])}, "add up to"),
        ({"sign_widths": np.int32([96, 32, 32])}, "different widths"),
        ({"sign_widths": np.int32([128, 32])}, "sign_widths lacks 64"),
        ({"sign_values": np.zeros(160, np.int32)}, "1 or -1"),
        ({"weight_names": ["output.weight"] * 2}, "twice"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, "attn_norm.weight, which cannot be rotated"),
        ({"weight_names": ["blk.7.attn_q.weight"]}, "blk.7.attn_q.weight, which is missing"),
        ({"inverse_weight_names": ["position_embd.weight"]}, "may name only token_embd"),
        ({"inverse_weight_names": 7}, "inverse_weight_names must be an array"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused_by_name(tmp_path, llama, keys, cause):
    path = engine.rewrite(llama, tmp_path / "bad.gguf", {f"prism.hadamard.{key}": value for key, value in keys.items()})
    with pytest.raises(api.LlamaError, match=cause):
        engine.load(path)


_NUMBERS = st.lists(st.integers(-(2**31), 2**31 - 1) | st.sampled_from([-1, 1, 64, 96]), max_size=4)
_VALUES = st.one_of(
    st.integers(-(2**63), 2**63),
    st.floats(),
    st.booleans(),
    st.text(max_size=3),
    st.lists(st.sampled_from(["output.weight", "token_embd.weight", "blk.0.ssm_out.weight", ""]), max_size=2),
    _NUMBERS.map(np.int32),
    _NUMBERS.map(np.float32),
)


_PLAUSIBLE = {
    "prism.hadamard.block_size": st.sampled_from([1, 2, 4, 8, 16, 32, 48, 64, 128]),
    "prism.hadamard.sign_mode": st.sampled_from(["identity", "explicit"]),
    "prism.hadamard.gdn_v_grouped": st.booleans(),
}


@accepts(0.05)
@given(st.data())
def test_any_value_of_a_key_is_read_or_refused(llama, data):
    file = GgufFile(llama)
    names = [key for key in file.metadata if key.startswith("prism.")] + ["prism.hadamard.gdn_v_grouped"]
    wild = st.dictionaries(st.sampled_from(names), _VALUES, min_size=1, max_size=2)
    changes = data.draw(st.fixed_dictionaries(_PLAUSIBLE) | wild)
    with refusable(api.LlamaError):
        rotations = read_rotations(Metadata({**file.metadata, **changes}), file.tensors)
        assert all(file.tensors[name].shape[-1] % one.block == 0 for name, one in rotations.items())
        keys = {**file.metadata, **changes}
        assert {rotations[name].block for name in keys["prism.hadamard.weight_names"]} == {
            keys["prism.hadamard.block_size"]
        }


@pytest.mark.parametrize("case", ["llama", "qwen3moe", "qwen35"])
def test_a_checkpoint_with_rotated_weights_converts_and_computes_the_same(tmp_path, case):
    own, plain = map(architectures.converted, rotated.write_checkpoints(tmp_path, case))
    assert GgufFile(own).metadata.get("prism.hadamard.gdn_v_grouped", False) == (case == "qwen35")
    ours, expected = (engine.logits_of(path, TOKENS, **architectures.EXACT) for path in (own, plain))
    assert engine.relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"schema_version": 4}, "schema_version is 4"),
        ({"signs": {"64": [2]}}, "1 and -1"),
        ({"tensors": [{"name": "model.absent.weight"}]}, "absent.weight, which the model has no use for"),
        ({"tensors": [{"name": "model.norm.weight"}]}, "cannot be rotated"),
        ({"tensors": [{"name": "model.embed_tokens.weight"}]}, "the role inverse-after-lookup"),
        ({"tensors": [{"name": "model.layers.1.mlp.experts.0.up_proj.weight"}]}, "all of blk.1.ffn_up_exps"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, changes, cause):
    path = rotated.write_checkpoints(tmp_path, "qwen3moe")[0] / "hadamard_packing.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(api.LlamaError, match=cause):
        architectures.converted(path.parent)


def test_a_checkpoint_with_rotated_weights_is_not_converted_as_if_they_were_plain(tmp_path):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/hadamard_packing.json").write_text("{}")
    with pytest.raises(api.LlamaError, match=r"hadamard_packing\.json"):
        engine.tiny_gguf(tmp_path)


def test_state_from_a_file_with_other_signs_is_refused(tmp_path, llama):
    signs = {"prism.hadamard.sign_values": np.ones(160, np.int32)}
    ours, other = (engine.context(engine.load(path)) for path in (llama, engine.rewrite(llama, tmp_path / "o", signs)))
    engine.decode_all(other, TOKENS)
    with pytest.raises(api.LlamaError, match="model"):
        api.llama_state_seq_set_data(ours, api.llama_state_seq_get_data(other, 0), 0)
