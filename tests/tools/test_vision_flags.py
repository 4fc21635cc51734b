"""Finding, converting and loading a model's projector."""

import json
import os
import shutil

import pytest

from pyllama.api.model import core_model
from pyllama.common.hub import locate
from pyllama.common.hub.choice import choose_projector
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType, GgufFile
from tests.support import commands, engine, hub_server, projectors, tiny
from tools.cli.flags import make_parser
from tools.flags import vision as vision_flags

IMAGE = projectors.image(*projectors.CASES["idefics3"].size)
BESIDE = ["m-Q4_K_M.gguf", "mmproj-m-f16.gguf", "mmproj-m-Q8_0.gguf", "mmproj-m-F32.gguf", "mmproj.json"]


@pytest.mark.parametrize(
    ("files", "model", "expected"),
    [
        (BESIDE, "m-Q4_K_M.gguf", "mmproj-m-Q8_0.gguf"),
        (BESIDE, "m-BF16.gguf", "mmproj-m-f16.gguf"),
        (BESIDE, "Q6_K/m-Q6_K-00001-of-00002.gguf", "mmproj-m-Q8_0.gguf"),
        ([*BESIDE, "Q6_K/mmproj-F32.gguf"], "Q6_K/m-Q6_K.gguf", "Q6_K/mmproj-F32.gguf"),
        (["llava-7b-mmproj-f16.gguf"], "llava-7b-Q4_K.gguf", "llava-7b-mmproj-f16.gguf"),
        (["other/mmproj-F16.gguf", "mmproj.json"], "m-Q8_0.gguf", None),
    ],
)
def test_which_projector_goes_with_a_model(files, model, expected):
    assert choose_projector(files, model) == expected


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return projectors.files(tmp_path_factory.mktemp("flags"), "idefics3")


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    """A checkpoint, with an empty cache of conversions."""
    monkeypatch.setattr(locate, "cache_folder", lambda: tmp_path / "cache")
    return shutil.copytree(files[0].with_name("idefics3"), tmp_path / "eye")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def parsed(*words):
    return make_parser("llama-cli", "").parse(list(map(str, words)))


def loaded(files, *words):
    return vision_flags.load_projector(parsed(*words), core_model(engine.load(files[0])))


def test_a_folder_is_converted_once_and_again_when_it_changes(files, folder):
    model, path = locate.local_model(folder), locate.local_projector(folder)
    found = projectors.embeddings(projectors.load(model, path), IMAGE)
    assert engine.relative_error(found, projectors.recorded("idefics3")[1]) < 5e-3
    written = path.stat().st_mtime_ns
    assert (locate.local_projector(folder), path.stat().st_mtime_ns) == (path, written)
    os.utime(folder / "preprocessor_config.json", ns=(1, 1))
    assert (newer := locate.local_projector(folder)) != path
    assert set(path.parent.iterdir()) == {model, newer}


def test_a_file_or_a_model_that_does_not_see_has_none(files, folder, tmp_path):
    text = tiny.write_checkpoint(tmp_path / "text")
    assert [locate.local_projector(path) for path in (files[0], text, tmp_path / "absent")] == [None] * 3
    with pytest.raises(ArgumentError, match="has no checkpoint of a vision model"):
        loaded(files, "--mmproj", text)


def test_the_flags_choose_the_projector(files, folder):
    own = locate.local_projector(folder)
    for words, expected in {
        ("-m", files[0]): None,
        ("-m", folder): own,
        ("-m", folder, "--no-mmproj"): None,
        ("-m", folder, "-mm", files[1]): files[1],
        ("-m", files[0], "--mmproj", folder): own,
    }.items():
        assert vision_flags.projector_path(parsed(*words)) == expected
    assert vision_flags.projector_bytes(parsed("-mm", files[1])) > files[1].stat().st_size
    assert vision_flags.projector_bytes(parsed("-mm", files[1], "--no-mmproj-offload")) == 0


def test_the_limits_reach_the_projector(files):
    counts = [
        len(projectors.embeddings(loaded(files, "-mm", files[1], "--image-max-tokens", n), IMAGE)) for n in (-1, 4)
    ]
    assert counts == [28, 4]
    with pytest.raises(ArgumentError, match="--image-min-tokens is above --image-max-tokens"):
        loaded(files, "--image-min-tokens", 9, "--image-max-tokens", 8)


def test_a_limit_that_the_projector_cannot_meet_is_refused(files, tmp_path):
    with pytest.raises(ArgumentError, match="takes 28 tokens, and the projector idefics3 cannot scale it up to"):
        loaded(files, "-mm", files[1], "--image-min-tokens", 29).parts(IMAGE)
    fixed = projectors.files(tmp_path, "gemma3")
    count = len(projectors.embeddings(loaded(fixed, "-mm", fixed[1]), IMAGE))
    assert loaded(fixed, "-mm", fixed[1], "--image-min-tokens", count, "--image-max-tokens", count).parts(IMAGE)
    with pytest.raises(ArgumentError, match="down to --image-max-tokens"):
        loaded(fixed, "-mm", fixed[1], "--image-max-tokens", count - 1).parts(IMAGE)


def test_a_projector_that_was_only_found_may_fail_with_a_warning(files, folder, caplog):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["UnheardOf"]}))
    assert loaded(files, "-m", folder) is None
    assert "will not see images" in caplog.text
    for words in (("-m", folder, "--image", "a.png"), ("--mmproj", folder)):
        with pytest.raises(UnsupportedError, match="no vision encoder that can be converted"):
            loaded(files, *words)
    with pytest.raises(ModelFileError, match=r"absent\.gguf"):
        loaded(files, "--mmproj", folder / "absent.gguf")


@pytest.mark.parametrize(("outtype", "name"), [("auto", "F16"), ("f32", "F32"), ("bf16", "BF16"), ("q8_0", "Q8_0")])
def test_llama_convert_writes_a_projector(files, folder, tmp_path, outtype, name):
    commands.output_here("llama-convert", folder, "--mmproj", "--outtype", outtype, "-o", tmp_path)
    [path] = tmp_path.glob("*.gguf")
    assert (path.name, GgufFile(path).tensors["mm.model.fc.weight"].type) == (f"mmproj-eye-{name}.gguf", GgmlType[name])
    found = projectors.embeddings(projectors.load(files[0], path), IMAGE)
    assert engine.relative_error(found, projectors.recorded("idefics3")[1]) < 3e-2


def test_llama_convert_refuses_by_name_and_writes_nothing(folder, tmp_path):
    def refusal(source, *words):
        return commands.refusal_here("llama-convert", source, "--mmproj", "-o", tmp_path, *words)

    assert "no vision encoder" in refusal(tiny.write_checkpoint(tmp_path / "text"))
    before = contents(folder)
    assert "model.safetensors" in refusal(folder, "-o", folder / "model.safetensors")
    assert contents(folder) == before
    (folder / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in refusal(folder)
    assert not list(tmp_path.glob("*.gguf*"))


@pytest.fixture
def hub(files, folder, tmp_path):
    """`find` gives the name of the projector that each command line leads to, in one process."""
    model = {"m-Q8_0.gguf": files[0].read_bytes()}
    repositories = {
        "test/gguf": model | {"mmproj-m-F16.gguf": files[1].read_bytes(), "mmproj-m-F32.gguf": b"unwanted"},
        "test/blind": model,
        "test/original": contents(folder),
        "test/text": contents(tiny.write_checkpoint(tmp_path / "text")),
    }
    source = """
        import sys
        from tools.cli.flags import make_parser
        from tools.flags import source, vision
        for line in sys.argv[1:]:
            source.model_path(args := make_parser("", "").parse(line.split()))
            path = vision.projector_path(args)
            print(path and path.is_file() and path.name)
    """
    with hub_server.serve(repositories) as (address, fetched):
        variables = {
            "HF_HOME": tmp_path / "home",
            "HF_HUB_CACHE": tmp_path / "hub",
            "PYLLAMA_CACHE": tmp_path / "cache",
        }

        def find(*lines):
            done = commands.script(source, *lines, **variables, HF_ENDPOINT=address, HF_TOKEN="")
            assert (done.returncode, done.stderr) == (0, b"")
            return done.stdout.decode().split()

        yield find, repositories, fetched


def test_a_gguf_repositorys_projector_is_fetched_once_and_then_found_offline(hub):
    find, repositories, fetched = hub
    assert find("-hf test/gguf --no-mmproj", "-hf test/blind") == ["None", "None"]
    assert fetched == ["m-Q8_0.gguf"] * 2
    assert find("-hf test/gguf", "-hf test/gguf -hff m-Q8_0.gguf") == ["mmproj-m-F16.gguf"] * 2
    repositories.clear()
    assert find("-hf test/gguf:q8_0 --offline") == ["mmproj-m-F16.gguf"]
    assert fetched[2:] == ["mmproj-m-F16.gguf"]


def test_a_checkpoints_projector_is_converted_when_first_needed_and_then_needs_no_hub(hub):
    find, repositories, fetched = hub
    assert find("-hf test/original --no-mmproj", "-hf test/text") == ["None", "None"]
    count = len(fetched)
    [name] = find("-hf test/original")
    assert (name[:16], name[-9:], len(fetched)) == ("mmproj-original-", "-F16.gguf", count)
    repositories.clear()  # asking the hub would now give a warning
    assert find("-hf test/original", "-hf test/original:f16 --offline", "-hf test/text") == [name, name, "None"]
