import gguf
import numpy as np
import pytest

import include_api as api
from pyllama.errors import ModelFileError
from pyllama.ggml import GgufFile
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf
from tests.support import commands, engine, tiny


@pytest.fixture
def shards(tiny_path, tmp_path):
    return engine.split(tiny_path, tmp_path / "m", 8)


def logits(model):
    return engine.decode_all(engine.context(model), tiny.TOKENS[:9])


def test_any_shard_finds_its_siblings(shards, tiny_model):
    assert [path.name for path in shards] == [f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for path in shards:
        np.testing.assert_array_equal(logits(engine.load(path)), logits(tiny_model))
    np.testing.assert_array_equal(logits(engine.load(shards[1], use_mmap=False)), logits(tiny_model))


def test_a_missing_shard_is_named(shards):
    shards[2].unlink()
    with pytest.raises(ModelFileError, match=r"m-00003-of-00003\.gguf is missing"):
        engine.load(shards[1])


def test_shards_of_other_names_load_as_a_list(shards, tiny_model):
    renamed = [path.rename(path.with_name(name)) for path, name in zip(shards, "abc", strict=True)]
    params = api.llama_model_default_params()
    np.testing.assert_array_equal(logits(api.llama_model_load_from_splits(renamed, params)), logits(tiny_model))
    with pytest.raises(ModelFileError, match=r"must end in -00002-of-00003\.gguf"):
        engine.load(renamed[1])
    with pytest.raises(ModelFileError, match="should be shard 2 of 3, but says that it is 3 of 3"):
        api.llama_model_load_from_splits([renamed[0], renamed[2], renamed[1]], params)


def test_a_shard_of_another_split_is_refused(shards, tiny_path, tmp_path):
    engine.split(tiny_path, tmp_path / "other", 7)[1].replace(shards[1])
    with pytest.raises(ModelFileError, match="an earlier shard has too"):
        engine.load(shards[0])


def test_split_paths():
    assert api.llama_split_path("/m/a", 1, 4) == "/m/a-00002-of-00004.gguf"
    assert [api.llama_split_prefix("/m/a-00002-of-00004.gguf", number, 4) for number in (1, 2)] == ["/m/a", None]


@pytest.mark.parametrize("limit", [["--split-max-tensors", 5], ["--split-max-size", "1M", "--no-tensor-first-split"]])
def test_splitting_and_merging_gives_the_file_back(tiny_path, tmp_path, limit):
    plan = commands.output_here("llama-gguf-split", *limit, "--dry-run", tiny_path, tmp_path / "m")
    assert not list(tmp_path.iterdir())
    assert commands.output_here("llama-gguf-split", *limit, tiny_path, tmp_path / "m") == plan
    shards = sorted(tmp_path.iterdir())
    assert [len(GgufFile(path).tensors) for path in shards] == ([5, 5, 5, 5, 1] if 5 in limit else [0, 21])
    commands.output_here("llama-gguf-split", "--merge", shards[-1], tmp_path / "whole.gguf")
    assert (tmp_path / "whole.gguf").read_bytes() == tiny_path.read_bytes()
    assert "exists already" in commands.refusal_here("llama-gguf-split", "--merge", shards[0], tmp_path / "whole.gguf")


def test_a_copy_keeps_the_type_of_every_key(tiny_path, tmp_path):
    kinds = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"]
    keys = {kind: np.dtype(kind).type(7) for kind in kinds} | {f"{kind}s": np.arange(3, dtype=kind) for kind in kinds}
    keys |= {"flag": True, "text": "é", "texts": ["", "a"], "general.alignment": 64}
    tensors = [PlannedTensor.copy_of(tensor, name) for name, tensor in GgufFile(tiny_path).tensors.items()]
    write_gguf(tmp_path / "a.gguf", keys, tensors)
    write_gguf(tmp_path / "b.gguf", GgufFile(tmp_path / "a.gguf").typed_keys, tensors)
    reader = gguf.GGUFReader(tmp_path / "b.gguf")
    assert [reader.fields[kind].types[0].name.lower() for kind in kinds] == kinds
    assert [reader.fields[f"{kind}s"].types[1].name.lower() for kind in kinds] == kinds
    assert all(np.array_equal(reader.fields[key].contents(), value) for key, value in keys.items())
    assert [t.data.tobytes() for t in reader.tensors] == [b"".join(map(bytes, t.pieces())) for t in tensors]
