import numpy as np
import pytest
from pyllama_tools.convert import main

import include_api as api
from pyllama.ggml import GgufFile
from tests.support import commands, engine, hub_server, probes, tiny, tiny_adapters, tiny_encoders
from tests.support import embedding_cases as cases

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("name", tiny_adapters.LORAS)
def test_an_adapter_gives_the_logits_of_pefts_merged_model(tmp_path, name):
    base = tiny_adapters.LORAS[name][0]
    model = engine.load(engine.tiny_gguf(tmp_path, base))
    adapter = api.llama_adapter_lora_init(model, tiny_adapters.lora_gguf(tmp_path, tmp_path / base, name))
    ctx = engine.context(model)
    api.llama_set_adapters_lora(ctx, [adapter], [1])
    found = engine.decode_all(ctx, cases.TOKENS)[cases.ROWS]
    assert engine.relative_error(found, probes.recorded("embeddings")[f"lora {name}"]) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"use_dora": True}}, "use_dora"),
        ({"config": {"modules_to_save": ["lm_head"]}}, "modules_to_save"),
        ({"config": {"bias": "all"}}, "bias is 'all'"),
        ({"config": {"peft_type": "IA3"}}, "IA3"),
        ({"config": {"init_lora_weights": "pissa"}}, "pissa"),
        ({"config": {"alpha_pattern": {"(": 1}}}, "no regular expression"),
        ({"config": {"alpha_pattern": {"a{99999999999}": 1}}}, "no regular expression"),
        ({"config": {"alpha_pattern": {".*": 3e38}, "lora_alpha": 1e-3}}, "not finite in float32"),
        ({"config": {"alora_invocation_tokens": [277]}}, "alora_invocation_tokens"),
        ({"edit": lambda tensors: tensors.pop(f"{Q}.lora_B.weight")}, "only one of the two"),
        ({"edit": lambda tensors: tensors[f"{Q}.lora_B.weight"].fill(np.nan)}, "NaN"),
        ({"edit": lambda tensors: tensors.update({f"{Q}.lora_A.weight": np.ones((4, 32))})}, "another model's"),
        ({"edit": lambda tensors: tensors.update({f"{Q}.lora_A.weight": np.ones(())})}, "another model's"),
        ({"edit": lambda tensors: tensors.update({"lm_head.weight": np.ones((4, 32))})}, "has lm_head.weight"),
        ({"name": "gpt2"}, "llama has no such matrix"),
    ],
)
def test_what_is_more_than_a_lora_of_this_model_is_refused(tiny_path, tmp_path, changes, message):
    with pytest.raises(api.LlamaError, match=message):
        tiny_adapters.lora_gguf(tmp_path, tiny_path, **changes)
    assert not list(tmp_path.glob("*.gguf"))


def test_berts_pooler_is_left_out_as_it_is_from_the_model(tmp_path):
    base, width = tiny_encoders.gguf(tmp_path), tiny_encoders.CONFIGS["bert"]["hidden_size"]

    def convert(*modules):
        def edit(tensors):
            tensors.clear()
            for module in modules:
                tensors[f"base_model.model.{module}.lora_A.weight"] = np.ones((2, width), np.float32)
                tensors[f"base_model.model.{module}.lora_B.weight"] = np.ones((width, 2), np.float32)

        return tiny_adapters.lora_gguf(tmp_path, base, edit=edit)

    written = GgufFile(convert("pooler.dense", "encoder.layer.0.attention.self.query"))
    assert list(written.tensors) == ["blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"]
    with pytest.raises(api.ModelFileError, match="changes no weight"):
        convert("pooler.dense")


def test_a_change_to_the_image_encoder_is_refused_unless_it_is_zero(tiny_path, tmp_path):
    def convert(fill):
        module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
        factors = {"A": np.ones((4, 8), np.float32), "B": np.full((8, 4), fill, np.float32)}
        more = {f"{module}.lora_{letter}.weight": values for letter, values in factors.items()}
        return tiny_adapters.lora_gguf(tmp_path, tiny_path, edit=lambda tensors: tensors.update(more))

    with pytest.raises(api.UnsupportedError, match=r"vision_tower.* cannot change an image or audio encoder"):
        convert(0.1)
    assert len(GgufFile(convert(0)).tensors) == 28


def test_an_adapter_that_was_not_converted_says_how_to(tiny_path, tmp_path):
    with pytest.raises(api.ModelFileError, match="convert a PEFT adapter with llama-convert"):
        api.llama_adapter_lora_init(engine.load(tiny_path), tiny_adapters.write_peft(tmp_path))


def test_the_tool_needs_a_base_and_never_overwrites_it(tmp_path, capsys):
    base, adapter = engine.tiny_gguf(tmp_path), tiny_adapters.write_peft(tmp_path / "peft")
    before = base.read_bytes()
    for words, message in [
        ([adapter], "give that with --base"),
        ([adapter, "--base", tmp_path / "absent"], "does not exist"),
        ([adapter, "--base", base, "-o", base], "the base model"),
        ([tmp_path / "llama", "--base", base], "--base is for adapters"),
    ]:
        assert main(list(map(str, words))) == 1
        assert message in capsys.readouterr().err
    assert base.read_bytes() == before
    assert main([str(adapter), "--base", str(base), "--outtype", "f16", "-o", str(tmp_path)]) == 0
    assert GgufFile(tmp_path / "peft-F16.gguf").metadata["adapter.type"] == "lora"


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_hub_gives_an_adapter_with_its_bases_config_and_an_encoder_with_its_pooling(tmp_path):
    adapter = tiny_adapters.write_peft(tmp_path / "peft", config={"base_model_name_or_path": "test/base"})
    repositories = {
        "test/lora": files_of(adapter),
        "test/base": files_of(tiny.write_checkpoint(tmp_path / "base")),
        "test/bert": files_of(tiny_encoders.write_checkpoint(tmp_path / "bert")),
    }
    with hub_server.serve(repositories) as (address, fetched):
        hub = {"HF_ENDPOINT": address, "HF_HOME": tmp_path / "home", "HF_HUB_CACHE": tmp_path / "hub", "HF_TOKEN": ""}
        commands.output("llama-convert", "test/lora", "-o", tmp_path, **hub)
        assert sorted(fetched) == ["adapter_config.json", "adapter_model.safetensors", "config.json"]
        commands.output("llama-convert", "test/bert", "-o", tmp_path, **hub)
    assert len(GgufFile(tmp_path / "lora-F32.gguf").tensors) == 2 * 7 * 2
    assert GgufFile(tmp_path / "bert-F16.gguf").metadata["bert.pooling_type"] == api.LLAMA_POOLING_TYPE_MEAN
