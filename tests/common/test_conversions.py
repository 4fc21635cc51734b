"""Cached conversions that are outdated or damaged, and the files that they are made from."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

import pyllama
from pyllama.common.hub import conversions, file_records
from pyllama.common.hub.locate import hub_model, hub_projector, local_model, local_projector
from pyllama.convert.hf.checkpoint_files import ADAPTER_CONFIG, SETTINGS, checkpoint_files
from pyllama.errors import DownloadError, ModelFileError
from pyllama.files.watched import WatchedFile
from pyllama.ggml import GgufFile
from tests.support import commands, engine, projectors, tiny, tiny_encoders
from tests.support.hub_fixtures import OFFLINE, ONLINE, files_of, hub_fixture  # noqa: F401

NAME, KEY = "test/owl", "llama.rope.freq_base"
DAMAGE = {
    "cut": lambda body: body[:-100],
    "zeroed": lambda body: bytes(len(body)),
    "a bit": lambda body: body[:-99] + b"\x55" * 99,
}


def checkpoint(tmp_path, theta=1000.0):
    return tiny.write_checkpoint(tmp_path / f"hf{theta:.0f}", config={"rope_theta": theta})


def theta(path):
    return GgufFile(path).metadata[KEY]


@pytest.fixture(scope="module")
def vision_checkpoint(tmp_path_factory):
    return projectors.files(tmp_path_factory.mktemp("vision"), "idefics3")[0].with_name("idefics3")


def replace_keeping_times(path, old, new):
    stat, body = path.stat(), path.read_bytes()
    assert (len(old), old in body) == (len(new), True)
    path.write_bytes(body.replace(old, new))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("way", ["in place", "renamed", "relinked"])
def test_a_folder_with_the_same_sizes_and_times_is_converted_again(hub, tmp_path, way):
    folder = checkpoint(tmp_path)
    other = shutil.copytree(folder, tmp_path / "other")
    replace_keeping_times(other / "config.json", b"1000.0", b"2000.0")
    if way == "relinked":
        (folder / "config.json").rename(tmp_path / "blob")
        (folder / "config.json").symlink_to(tmp_path / "blob")
    assert theta(local_model(folder)) == 1000
    if way == "in place":
        replace_keeping_times(folder / "config.json", b"1000.0", b"2000.0")
    elif way == "renamed":
        shutil.rmtree(folder)
        other.rename(folder)
    else:
        (other / "config.json").replace(tmp_path / "blob")
    assert theta(path := local_model(folder)) == 2000
    assert list(path.parent.iterdir()) == [path]


def test_a_change_in_a_modules_folder_is_seen_whatever_its_name(hub, tmp_path):
    folder = tiny_encoders.write_checkpoint(tmp_path / "hf")
    (folder / "1_Pooling").rename(folder / "pool")
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("1_Pooling", "pool"))
    (folder / "pool/config.json").write_text('{"pooling_mode": "mean"}')
    first = GgufFile(local_model(folder)).metadata["bert.pooling_type"]
    replace_keeping_times(folder / "pool/config.json", b'"mean"', b'"cls" ')
    assert (first, GgufFile(local_model(folder)).metadata["bert.pooling_type"]) == (1, 2)  # llama.h's MEAN and CLS


def test_one_list_says_what_is_downloaded_and_what_is_watched(hub, tmp_path):
    files = files_of(checkpoint(tmp_path))
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"mm_vision_tower": "./vit/clip"}).encode()
    files |= {"modules.json": b"[]", "README.md": b"# Owl", "additional_chat_templates/tool_use.jinja": b"tools"}
    files |= dict.fromkeys(("sentence_bert_config.json", "vit/clip/config.json"), b"{ }")
    files["vit/clip/preprocessor_config.json"] = b"{}"
    unread = ("checkpoint-5/config.json", "consolidated.safetensors", "onnx/model.safetensors", "trainer_state.json")
    hub.repositories[NAME] = everything = files | dict.fromkeys(unread, b"unread")
    hub_model(NAME, ONLINE)
    assert set(files_of(next(tmp_path.glob("hub/*/snapshots/*")))) == set(files)
    for name, body in everything.items():
        (tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "all" / name).write_bytes(body)
    assert checkpoint_files(tmp_path / "all") == sorted(files)


@pytest.mark.parametrize("is_needed", [True, False])
def test_an_adapter_for_images_is_downloaded_and_watched_unless_the_weights_hold_it(hub, tmp_path, is_needed):
    files = files_of(tiny.write_checkpoint(tmp_path / "hf", config={} if is_needed else {"vision_lora": {"r": 4}}))
    adapter = {
        "vision-lora/adapter_config.json": b"{}",
        "vision-lora/adapter_model.safetensors": files["model.safetensors"],
    }
    hub.repositories[NAME] = files | adapter | {"speech-lora/adapter_config.json": b"unread"}
    hub_model(NAME, ONLINE)
    snapshot = next(tmp_path.glob("hub/*/snapshots/*"))
    assert set(files_of(snapshot)) == set(checkpoint_files(snapshot)) == {*files, *(adapter if is_needed else ())}


def test_a_checkpoint_without_its_adapter_is_taken_to_be_merged(hub, tmp_path, caplog):
    shapes = projectors.recorded("phi4mm")[0]
    folder = projectors.write_checkpoint(tmp_path / "hf", "phi4mm", shapes, for_transformers=True)
    assert GgufFile(local_projector(folder)).metadata["clip.projector_type"] == "phi4mm"
    assert "no folder vision-lora" in caplog.text


@pytest.mark.parametrize("name", ["phi3v", "phi4mm"])
def test_a_projector_is_sought_in_a_checkpoint_that_has_no_vision_config(hub, tmp_path, name):
    """The authors fix its sizes in their code, and the tensors here are smaller than those."""
    folder = projectors.write_checkpoint(tmp_path / "hf", name, projectors.recorded(name)[0])
    config = json.loads((folder / "config.json").read_text())
    del config["vision_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelFileError, match=r"patch_embedding.weight has shape .* means \((1024|1152), 3, 14, 14\)"):
        local_projector(folder)


def test_the_list_has_every_file_that_the_converter_names():
    source = "".join(path.read_text("utf-8") for path in Path(pyllama.__file__).parent.glob("convert/**/*.py"))
    named = set(re.findall(r'"([a-zA-Z][\w.]*\.(?:json|jinja|txt|model|tiktoken|md))"', source))
    assert {name for name in named if not name.startswith("tokenizer.ggml.")} - {ADAPTER_CONFIG} == set(SETTINGS)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_conversion_is_made_again(hub, vision_checkpoint, damage):
    hub.repositories[NAME] = files_of(vision_checkpoint)
    for find, source in (
        (local_model, [vision_checkpoint]),
        (local_projector, [vision_checkpoint]),
        (hub_model, [NAME, ONLINE]),
        (hub_projector, [NAME, ONLINE]),
        (hub_model, [NAME, OFFLINE]),
        (hub_projector, [NAME, OFFLINE]),
    ):
        whole = (path := find(*source)).read_bytes()
        path.write_bytes(DAMAGE[damage](whole))
        assert find(*source).read_bytes() == whole
    assert len(hub.fetched) == len(set(hub.fetched))


def test_a_damaged_conversion_that_cannot_be_made_again_is_refused(hub, tmp_path):
    hub.repositories[NAME] = files_of(checkpoint(tmp_path))
    (path := hub_model(NAME, ONLINE)).write_bytes(DAMAGE["a bit"](path.read_bytes()))
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(DownloadError, match="is damaged, and cannot be converted again"):
        hub_model(NAME, OFFLINE)


def test_a_conversion_may_be_opened_while_its_checksum_is_taken(hub, tmp_path, monkeypatch):
    """As by a second process that has converted the same checkpoint."""
    opened, checksum = [], file_records.checksum
    monkeypatch.setattr(file_records, "checksum", lambda path: opened.append(WatchedFile(path)) or checksum(path))
    path = local_model(tiny.write_checkpoint(tmp_path / "owl"))
    [file] = opened
    file.check()
    assert conversions.is_current(path)


def test_a_moved_cache_stays_good(hub, tmp_path, monkeypatch):
    hub.repositories[NAME] = files_of(checkpoint(tmp_path))
    name = hub_model(NAME, ONLINE).name
    monkeypatch.setenv("PYLLAMA_CACHE", str(moved := (tmp_path / "cache").rename(tmp_path / "moved")))
    os.utime(moved / "models" / name)
    hub.requests.clear()
    assert (hub_model(NAME, ONLINE), hub.requests) == (moved / "models" / name, [])


@pytest.fixture
def unversioned(hub, tmp_path):
    """A conversion with no record, which gives other results than today's, and its checkpoint, which lacks a file."""
    files = files_of(checkpoint(tmp_path))
    hub.repositories[NAME] = files | {"generation_config.json": b"{}"}
    path = hub_model(NAME, ONLINE)
    engine.rewrite(path, tmp_path / "old.gguf", {KEY: 7.0}).replace(path)
    shutil.rmtree(tmp_path / "cache/records")
    (link := next(tmp_path.glob("hub/*/snapshots/*/generation_config.json"))).resolve().unlink()
    link.unlink()
    hub.fetched.clear()
    return path


def test_an_outdated_conversion_fetches_only_what_its_own_commit_lacks(hub, tmp_path, unversioned):
    hub.repositories[NAME] = revised = files_of(checkpoint(tmp_path, 2000.0))
    revised["model.safetensors"] = revised["model.safetensors"][:-1] + b"\1"
    assert (hub_model(NAME, ONLINE), theta(unversioned), hub.fetched) == (unversioned, 1000, ["generation_config.json"])
    hub.requests.clear()
    source = f"""
        import sys
        from pyllama.common.hub.locate import HubOptions, hub_model, hub_projector
        print(hub_model("{NAME}", HubOptions()), hub_projector("{NAME}", HubOptions()))
        print({{"huggingface_hub", "safetensors", "pyllama.convert.hf.converter"}} & set(sys.modules))
    """
    assert (commands.script(source).stdout.decode().split(), hub.requests) == ([str(unversioned), "None", "set()"], [])


def test_offline_an_outdated_conversion_is_made_again_and_completed_later(hub, unversioned):
    assert theta(hub_model(NAME, OFFLINE)) == 1000
    written = unversioned.stat().st_ino
    files = hub.repositories.pop(NAME)
    assert [hub_model(NAME, options).stat().st_ino for options in (OFFLINE, ONLINE)] == [written] * 2
    hub.repositories[NAME] = files
    assert (theta(hub_model(NAME, ONLINE)), hub.fetched) == (1000, ["generation_config.json"])
    assert conversions.is_current(unversioned)


def test_an_outdated_conversion_runs_until_its_checkpoint_can_be_had(hub, tmp_path, unversioned, caplog):
    shutil.rmtree(tmp_path / "hub")
    files = hub.repositories.pop(NAME)
    assert [theta(hub_model(NAME, options)) for options in (OFFLINE, ONLINE)] == [7, 7]
    assert caplog.text.count("is out of date") == 2
    hub.repositories[NAME] = files
    assert theta(hub_model(NAME, ONLINE)) == 1000


def test_a_later_converter_converts_everything_again(hub, vision_checkpoint, monkeypatch):
    def inodes():
        paths = (
            local_model(vision_checkpoint),
            local_projector(vision_checkpoint),
            hub_model(NAME, ONLINE),
            hub_projector(NAME, ONLINE),
        )
        return [path.stat().st_ino for path in paths]

    hub.repositories[NAME] = files_of(vision_checkpoint)
    first = inodes()
    assert inodes() == first
    monkeypatch.setattr(conversions, "CONVERTER_VERSION", conversions.CONVERTER_VERSION + 1)
    assert all(old != new for old, new in zip(first, inodes(), strict=True))


def test_an_interrupted_update_leaves_the_older_checkpoint(hub, tmp_path):
    hub.repositories[NAME] = files_of(checkpoint(tmp_path))
    hub_model(NAME, ONLINE).unlink()
    hub.repositories[NAME] = revised = files_of(checkpoint(tmp_path, 2000.0))
    revised["model.safetensors"], hub.breaks["model.safetensors"] = revised["model.safetensors"][:-1] + b"\1", 100
    for options in (ONLINE, OFFLINE):
        path = hub_model(NAME, options)
        assert theta(path) == 1000
        path.unlink()
    hub.breaks.clear()
    assert theta(hub_model(NAME, ONLINE)) == 2000


def test_a_projector_is_converted_from_its_models_commit(hub, vision_checkpoint, tmp_path):
    hub.repositories[NAME] = files_of(vision_checkpoint)
    hub_model(NAME, ONLINE)
    hub.repositories[NAME] |= {"preprocessor_config.json": b"of another commit"}
    found = GgufFile(hub_projector(NAME, ONLINE._replace(token="")))  # other options, so the listing is not reused
    assert found.tensors.keys() == GgufFile(local_projector(vision_checkpoint)).tensors.keys()
