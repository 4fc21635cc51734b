"""Downloads that are refused, interrupted, damaged, or there already."""

import hashlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyllama import Llama
from pyllama.common.hub import transfer
from pyllama.common.hub.locate import HubOptions, hub_model, hub_mtp_layer, hub_projector
from pyllama.common.hub.repository import Repository, named_architecture
from pyllama.errors import DownloadError, UnsupportedError
from pyllama.progress import Progress
from tests.support import commands, engine, tiny
from tests.support.hub_fixtures import OFFLINE, ONLINE, files_of, hub_fixture  # noqa: F401

NAME, FILE = "test/owl", "owl-Q4_K_M.gguf"
REPLY = ("-p", "hi", "-n", "4", "--temp", "0")


@pytest.fixture(scope="module")
def model(tiny_path):
    """Large enough to show progress."""
    return tiny_path.read_bytes() + random.Random(0).randbytes(5 << 20)


@pytest.fixture(scope="module")
def shards(tiny_path, tmp_path_factory):
    paths = engine.split(tiny_path, tmp_path_factory.mktemp("shards") / "owl-Q8_0", 8)
    return {f"Q8_0/{path.name}": path.read_bytes() for path in paths}


def revised(files):
    return {name: body + b"new" for name, body in files.items()}


def beside(path):
    return [file.read_bytes() for file in sorted(path.parent.glob("*-of-*.gguf"))]


def partials(tmp_path):
    return list(tmp_path.rglob("*.incomplete"))


def test_the_model_is_fetched_and_its_drafters_are_not(hub, model):
    drafters = {f"{kind}-owl-Q8_0.gguf": b"drafter" for kind in ("dflash", "dspark", "eagle3", "owl-mtp")}
    hub.repositories |= {NAME: drafters | {"owl-MXFP4.gguf": model}, "test/drafters": drafters}
    assert hub_model(NAME, ONLINE).read_bytes() == model
    with pytest.raises(DownloadError, match="has no model on the hub; its GGUF files are: dflash-owl"):
        hub_model("test/drafters", ONLINE)
    assert hub.fetched == ["owl-MXFP4.gguf"]


def test_an_unknown_architecture_is_refused_from_the_first_bytes(hub, tiny_path, tmp_path):
    path = engine.rewrite(tiny_path, tmp_path / "odd.gguf", {"general.architecture": "unheard-of"})
    hub.repositories[NAME], hub.breaks[FILE] = {FILE: path.read_bytes()}, 1000
    for model in (("-hf", NAME), ("-m", path)):
        line = commands.refusal_here("llama-cli", *model, *REPLY)
        assert "the architecture 'unheard-of' is not supported" in line
        assert len(line) < 140 + len(str(model[1]))
    assert not partials(tmp_path)
    hub.breaks.clear()
    renamed = ("--override-kv", "general.architecture=str:llama")
    expected = commands.output_here("llama-cli", "-m", tiny_path, *REPLY)
    assert commands.output_here("llama-cli", "-hf", NAME, *renamed, *REPLY) == expected


@pytest.mark.parametrize("filename", [None, FILE])
def test_an_unknown_architectures_vocabulary_can_still_be_fetched(hub, tiny_path, tmp_path, filename):
    path = engine.rewrite(tiny_path, tmp_path / "odd.gguf", {"general.architecture": "unheard-of"})
    hub.repositories |= {NAME: {FILE: path.read_bytes()}, "test/other": {FILE: path.read_bytes()}}
    hub.breaks[FILE] = 1000
    with pytest.raises(UnsupportedError, match="'unheard-of' is not supported"):
        Llama.from_pretrained(NAME, filename)
    hub.breaks.clear()
    tokens = Llama.from_pretrained(NAME, filename, vocab_only=True).tokenize(b"hi")
    assert json.loads(commands.output_here("llama-tokenize", "-hf", "test/other", "-p", "hi", "--ids")) == tokens


@given(st.binary(max_size=40), st.text("abc-3é", max_size=30), st.integers(0, 200))
def test_the_architecture_is_read_whole_or_not_at_all(before, name, cut):
    key, value = b"general.architecture", name.encode()
    entry = len(key).to_bytes(8, "little") + key + (8).to_bytes(4, "little") + len(value).to_bytes(8, "little") + value
    assert named_architecture((before + entry + bytes(9))[:cut]) == (name if cut >= len(before + entry) else None)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["UnheardOf"]}, "the model class 'UnheardOf' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
    ],
)
def test_a_checkpoint_is_refused_by_its_config_alone(hub, tmp_path, config, words):
    files = files_of(tiny.write_checkpoint(tmp_path / "hf"))
    hub.repositories[NAME] = files | {"config.json": json.dumps(json.loads(files["config.json"]) | config).encode()}
    out = tmp_path / "out.gguf"
    for line in (("cli", "-hf", NAME, *REPLY), ("convert", NAME, "-o", out), ("quantize", NAME, out, "Q8_0")):
        refusal = commands.refusal_here(f"llama-{line[0]}", *line[1:])
        assert words in refusal
        assert len(refusal) < 400
    assert "no vision encoder" in commands.refusal_here("llama-convert", NAME, "--mmproj", "-o", out)
    assert hub.fetched == ["config.json"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("kill", ["SIGINT", "SIGKILL"])
def test_a_download_resumes_after_a_signal(hub, model, tmp_path, kill):
    hub.repositories[NAME], hub.breaks[FILE], hub.stall = {FILE: model}, len(model) * 3 // 4, threading.Event()
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a shell may have it ignored
    source = f"{default}; from tools.tokenizer import main; main(['-hf', '{NAME}', '-p', 'hi'])"
    with subprocess.Popen([sys.executable, "-c", source], cwd=commands.ROOT, stderr=subprocess.DEVNULL) as process:
        while [path.stat().st_size for path in partials(tmp_path)] != [hub.breaks[FILE]]:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(getattr(signal, kill))
    hub.stall.set()
    hub.breaks.clear()
    assert hub_model(NAME, ONLINE).read_bytes() == model
    assert (hub.starts, partials(tmp_path)) == ([0, len(model) * 3 // 4], [])


def interrupt(hub, file, offset=1000):
    hub.breaks[file] = offset
    with pytest.raises(DownloadError, match=r"cannot fetch|sent only part"):
        hub_model(NAME, ONLINE)
    hub.breaks.clear()
    hub.starts.clear()


@pytest.mark.parametrize("mishap", ["no ranges", "range refused", "range unnamed", "damaged", "too long", "updated"])
def test_what_cannot_be_resumed_is_fetched_whole(hub, model, tmp_path, mishap):
    hub.repositories[NAME] = {FILE: model}
    interrupt(hub, FILE)
    [partial] = partials(tmp_path)
    hub.takes_ranges = mishap != "no ranges"
    hub.range_answer = {"range refused": 416, "range unnamed": 206}.get(mishap)
    partial.write_bytes({"damaged": bytes(1000), "too long": model + b"x"}.get(mishap, model[:1000]))
    if mishap == "updated":
        hub.repositories[NAME] = revised(hub.repositories[NAME])
    assert hub_model(NAME, ONLINE).read_bytes() == hub.repositories[NAME][FILE]
    assert (hub.starts[-1], partials(tmp_path)) == (0, [])


def test_a_mirror_may_leave_the_commit_out_of_its_listing(hub, model):
    hub.repositories[NAME], hub.lists_commit = {FILE: model}, False
    path = hub_model(NAME, ONLINE)
    assert (path.parent.name, path.read_bytes()) == (hub.revision(NAME)[0], model)


@pytest.mark.parametrize("algorithm", ["md5", "sha3_256"])
def test_the_listed_checksum_counts_where_the_etag_is_another(hub, model, algorithm):
    hub.repositories[NAME], hub.garbled = {FILE: model}, {FILE}
    hub.tag = lambda body: hashlib.new(algorithm, body).hexdigest()
    with pytest.raises(DownloadError, match="arrived damaged"):
        hub_model(NAME, ONLINE)
    hub.garbled.clear()
    assert hub_model(NAME, ONLINE).read_bytes() == model


def test_the_listed_size_counts_where_no_length_is_sent(hub, model):
    hub.repositories[NAME], hub.sends_lengths = {FILE: model}, False
    interrupt(hub, FILE)
    assert hub_model(NAME, ONLINE).read_bytes() == model
    assert hub.starts == [1000]


def test_a_huge_file_comes_in_ranges(hub, model, monkeypatch):
    monkeypatch.setattr(transfer, "_MAX_RANGE", 1 << 20)
    hub.repositories[NAME] = {FILE: model}
    assert hub_model(NAME, ONLINE).read_bytes() == model
    assert hub.starts == list(range(0, len(model), 1 << 20))


def test_a_file_that_arrives_damaged_is_not_kept(hub, model, tmp_path):
    hub.repositories[NAME], hub.garbled = {FILE: model}, {FILE}
    with pytest.raises(DownloadError, match="arrived damaged"):
        hub_model(NAME, ONLINE)
    assert not list(tmp_path.glob("hub/*/blobs/*"))


def test_processes_share_one_download(hub, model):
    hub.repositories[NAME] = {FILE: model}
    with ThreadPoolExecutor(3) as pool:
        assert [path.read_bytes() for path in pool.map(hub_model, [NAME] * 3, [ONLINE] * 3)] == [model] * 3
    assert hub.fetched == [FILE]


def test_a_file_on_xet_storage_has_one_bar_that_only_advances(hub, model, caplog):
    hub.repositories[NAME], hub.is_xet = {FILE: model}, True
    with caplog.at_level(logging.INFO, "pyllama.progress"):
        interrupt(hub, FILE, len(model) // 2)
        assert hub_model(NAME, ONLINE).read_bytes() == model
    steps = [record.msg for record in caplog.records if isinstance(record.msg, Progress)]
    assert {(step.task, step.total) for step in steps} == {(f"Downloading {FILE}", len(model))}
    assert [step.done for step in steps] == sorted({step.done for step in steps})
    assert steps[-1].done == len(model)


def test_huggingface_hub_and_pyllama_use_each_others_downloads(hub, model):
    hub.repositories |= {NAME: {FILE: model}, "test/theirs": {FILE: model}}
    assert hub_model(NAME, ONLINE).samefile(hf.hf_hub_download(NAME, FILE, local_files_only=True))
    assert Path(hf.hf_hub_download("test/theirs", FILE)).samefile(hub_model("test/theirs", ONLINE))
    hub.repositories[NAME]["README.md"] = b"a commit that leaves the model as it is"
    assert hub_model(NAME, ONLINE).read_bytes() == model
    assert (hub.fetched, hf.scan_cache_dir(hf.constants.HF_HUB_CACHE).warnings) == ([FILE] * 2, [])


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("damage", [lambda body: body[:5000], lambda body: bytes(len(body))], ids=["cut", "zeroed"])
def test_a_damaged_download_is_fetched_again(hub, model, monkeypatch, damage, has_links):
    def refuse(*arguments):
        raise OSError("no privilege")

    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    hub.repositories[NAME] = {FILE: model}
    hub_model(NAME, ONLINE).write_bytes(damage(model))
    assert [hub_model(NAME, options).read_bytes() for options in (ONLINE, ONLINE, OFFLINE)] == [model] * 3
    assert hub.fetched == [FILE] * 2


def test_an_interrupted_update_leaves_the_older_shards(hub, shards, caplog):
    hub.repositories[NAME] = shards
    hub_model(NAME, ONLINE)
    hub.repositories[NAME], hub.breaks[max(shards)] = revised(shards), 10
    hf.hf_hub_download(NAME, min(shards))  # which takes the new commit for the cached one
    assert beside(hub_model(NAME, ONLINE)) == list(shards.values())
    assert "using the cached copy" in caplog.text
    hub.repositories.clear()
    for options in (ONLINE, OFFLINE, HubOptions(file=max(shards), offline=True)):
        assert beside(hub_model(NAME, options)) == list(shards.values())
    hub.repositories[NAME], hub.breaks = revised(shards), {}
    for options in (ONLINE, OFFLINE):
        assert beside(hub_model(NAME, options)) == list(revised(shards).values())


def test_side_files_are_of_the_models_revision(hub, tiny_path):
    old = dict.fromkeys((FILE, "mmproj-F16.gguf", "mtp-owl-Q8_0.gguf"), tiny_path.read_bytes())
    old = {name: body + name.encode() for name, body in old.items()}

    def found(options):
        paths = [find(NAME, options) for find in (hub_model, hub_projector, hub_mtp_layer)]
        return [path and path.read_bytes() for path in paths]

    hub.repositories[NAME] = old
    assert found(ONLINE) == list(old.values())
    hub.repositories[NAME], hub.breaks["mmproj-F16.gguf"] = revised(old), 10
    with pytest.raises(DownloadError, match="cannot fetch"):
        found(ONLINE)
    assert found(OFFLINE) == list(old.values())
    assert found(HubOptions(offline=True, with_projector=False)) == [revised(old)[FILE], None, None]


def test_offline_a_cut_copy_gives_way_to_an_older_one(hub, model):
    hub.repositories[NAME] = {FILE: model}
    hub_model(NAME, ONLINE)
    hub.repositories[NAME] = revised({FILE: model})
    os.truncate(hf.hf_hub_download(NAME, FILE), 5000)
    assert hub_model(NAME, OFFLINE).read_bytes() == model


def test_a_plain_folder_is_updated_all_at_once(hub, shards, tmp_path):
    def download(**options):
        repository = Repository(NAME, local_dir=tmp_path / "here", **options)
        assert sorted(repository.files()) == list(shards)
        return beside(repository.download(min(shards)))

    hub.repositories[NAME] = shards
    hub_model(NAME, ONLINE)
    assert (download(), download(), hub.fetched) == (*[list(shards.values())] * 2, list(shards))
    hub.repositories[NAME], hub.breaks[max(shards)] = revised(shards), 10
    assert download() == download(offline=True) == list(shards.values())
    hub.breaks, hub.starts = {}, []
    assert (download(), hub.starts) == (list(revised(shards).values()), [10])


@pytest.mark.parametrize("name", ["../../../../up.gguf", "/root.gguf", "a\\..\\b.gguf", "c:drive.gguf"])
def test_a_name_cannot_lead_out_of_the_cache(hub, name):
    hub.repositories[NAME] = {name: b""}
    with pytest.raises(DownloadError, match="leads out of its folder"):
        hub_model(NAME, ONLINE)


def fill_llama_cache(folder, layout, files):
    """As llama.cpp's builds have left their downloads."""
    entries = {}
    for name, body in files.items():
        flat, bare = f"test_owl_{name.replace('/', '_')}", name.rpartition("/")[2]
        note = json.dumps({"url": f"https://hub.invalid/{NAME}/resolve/main/{name}", "etag": "x"}).encode()
        entries |= {
            "bare": {bare: body, f"{bare}.json": note},
            "flat": {flat: body, f"{flat}.etag": b"x"},
            "manifest": {
                flat: body,
                "manifest=test=owl=latest.json": json.dumps({"ggufFile": {"rfilename": min(files)}}).encode(),
            },
            "hub": {
                "models--test--owl/refs/main": b"c" * 40 + b"\n",
                f"models--test--owl/snapshots/{'c' * 40}/{name}": body,
            },
            "blobs": {f"models--test--owl/blobs/{hashlib.sha256(body).hexdigest()}": body},
        }[layout]
    for name, body in entries.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(body)
    for name, body in files.items() if layout == "blobs" else ():
        (link := folder / "models--test--owl/snapshots" / ("c" * 40) / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder / "models--test--owl/blobs" / hashlib.sha256(body).hexdigest())


@pytest.mark.parametrize("layout", ["bare", "flat", "manifest", "hub", "blobs"])
def test_llama_cpps_download_is_used_and_left_unchanged(hub, shards, tmp_path, layout):
    def state():
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in [folder, *folder.rglob("*")]}

    fill_llama_cache(folder := tmp_path / "llama.cpp", layout, shards)
    before, hub.repositories[NAME] = state(), shards | {"mmproj-F16.gguf": b"projector"}
    for options in (OFFLINE, HubOptions(file=min(shards), offline=True), ONLINE):
        assert (path := hub_model(NAME, options)).is_relative_to(folder)
        assert beside(path) == list(shards.values())
    for options in (ONLINE, OFFLINE):
        assert hub_projector(NAME, options).read_bytes() == b"projector"
    assert hub.fetched == ["mmproj-F16.gguf"]
    hub.repositories[NAME] = updated = {name: body[:-1] + bytes([body[-1] ^ 1]) for name, body in shards.items()}
    for options in (ONLINE, OFFLINE):
        assert beside(hub_model(NAME, options)) == list(updated.values())
    assert state() == before


def test_another_repositorys_flat_file_is_not_taken(hub, tmp_path):
    (folder := tmp_path / "llama.cpp").mkdir()
    (folder / "manifest=test=owl_v2=latest.json").write_text(json.dumps({"ggufFile": {"rfilename": FILE}}))
    for name in (f"test_owl_v2_{FILE}", FILE, "manifest=a=b=c.json", "junk.gguf.json"):
        (folder / name).write_bytes(b"\xff[")
    with pytest.raises(DownloadError, match="not in the cache"):
        hub_model(NAME, OFFLINE)
    assert hub_model(f"{NAME}_v2", OFFLINE) == folder / f"test_owl_v2_{FILE}"


@pytest.mark.skipif(sys.platform != "linux", reason="each system has its own cache folder")
def test_llama_cpps_default_folder_is_searched_too(hub, model, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    hub.repositories[NAME] = {FILE: model}
    fill_llama_cache(tmp_path / "llama.cpp", "flat", {FILE: model})
    assert (hub_model(NAME, ONLINE).parent, hub.fetched) == (tmp_path / "llama.cpp", [])
