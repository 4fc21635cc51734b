import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

import include_api as api
from tests.support import engine, tiny
from tests.support.server import eventually, serving

PROMPT, OTHER = tiny.TOKENS[:150], tiny.TOKENS[150:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def running(tiny_path, folder):
    model = shutil.copy(tiny_path, folder / "model.gguf")
    with serving("-m", model, "-c", 256, "-np", 2, "-t", 1, "--context-shift", "--slot-save-path", folder) as server:
        yield server


@pytest.fixture
def server(running):
    for slot in (0, 1):
        act(running, slot, "erase")
    return running


def act(server, slot, action, filename=None):
    return server.post(f"/slots/{slot}?action={action}", filename=filename)


def refusal(server, action, filename):
    return server.refusal(f"/slots/0?action={action}", filename=filename)["message"]


def complete(server, prompt, slot):
    """How many tokens came from the cache, and the logprobs of the next."""
    reply = server.post("/completion", prompt=prompt, id_slot=slot, n_predict=1, n_probs=3, temperature=0)
    return reply["timings"]["cache_n"], reply["completion_probabilities"]


@contextmanager
def busy(server, slot):
    fields = {"prompt": "a", "id_slot": slot, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/completion", json=fields):
        eventually(lambda: server.get("/slots")[slot]["is_processing"])
        yield


def test_a_restored_slot_is_a_prefix_with_the_same_numbers(server, folder):
    _, cold = complete(server, PROMPT, 0)
    saved = act(server, 0, "save", "一 a.bin")
    assert (saved["n_saved"], saved["n_written"]) == (150, (folder / "一 a.bin").stat().st_size)
    assert act(server, 0, "erase") == {"id_slot": 0, "n_erased": 150}
    assert act(server, 0, "erase")["n_erased"] == 0
    restored = act(server, 1, "restore", "一 a.bin")
    assert (restored["id_slot"], restored["n_restored"], restored["n_read"]) == (1, 150, saved["n_written"])
    assert complete(server, PROMPT, 1) == (149, cold)


def test_an_empty_slot_is_saved_too(server):
    assert act(server, 0, "save", "empty")["n_saved"] == 0
    complete(server, PROMPT, 0)
    assert act(server, 0, "restore", "empty")["n_restored"] == 0
    assert complete(server, PROMPT, 0)[0] == 0


def test_idle_slots_make_room(server):
    _, cold = complete(server, PROMPT, 0)
    act(server, 0, "save", "large")
    complete(server, OTHER, 1)
    assert act(server, 0, "restore", "large")["n_restored"] == 150
    assert complete(server, PROMPT, 0) == (149, cold)


def test_a_failed_restore_loses_nothing(server, folder, tiny_model, tmp_path):
    for name, model, tokens in [
        ("too-long", tiny_model, tiny.TOKENS),
        ("foreign", engine.load(engine.tiny_gguf(tmp_path)), OTHER),
    ]:
        engine.decode_all(ctx := engine.context(model), tokens)
        api.llama_state_seq_save_file(ctx, folder / name, 0, tokens)
    (folder / "cut").write_bytes((folder / "foreign").read_bytes()[:-64])
    (folder / "folder").mkdir()
    complete(server, PROMPT[:100], 0)
    complete(server, OTHER, 1)
    causes = {"too-long": "300 cells", "foreign": "another model", "cut": "cut short", "model.gguf": "model.gguf is"}
    for name, cause in (causes | dict.fromkeys(("absent", "folder"), "no file")).items():
        message = refusal(server, "restore", name)
        assert cause in message
        assert folder.name not in message
    assert [complete(server, *pair)[0] for pair in ((PROMPT[:100], 0), (OTHER, 1))] == [99, 149]


def test_saving_spares_the_model_and_folders(server, folder, tiny_path):
    (folder / "taken").mkdir()
    assert refusal(server, "save", "model.gguf") == "filename: cannot write model.gguf: it is the model"
    assert refusal(server, "save", "taken") == "filename: cannot write taken: it is not a regular file"
    assert (folder / "model.gguf").read_bytes() == tiny_path.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="a limit on file size stands in for a full disk")
def test_a_failed_save_keeps_the_older_file(server, folder):
    from resource import RLIMIT_FSIZE, prlimit

    complete(server, PROMPT[:5], 0)
    act(server, 0, "save", "kept")
    complete(server, PROMPT, 0)
    pid, before = server.process.pid, sorted(os.listdir(folder))
    limits = prlimit(pid, RLIMIT_FSIZE)
    prlimit(pid, RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        error = server.refusal("/slots/0?action=save", 507, filename="kept")
    finally:
        prlimit(pid, RLIMIT_FSIZE, limits)
    assert error["message"].startswith("filename: cannot write kept: ")
    assert (sorted(os.listdir(folder)), complete(server, PROMPT, 0)[0]) == (before, 149)
    assert act(server, 0, "restore", "kept")["n_restored"] == 5


def test_names_cannot_leave_the_folder(server, folder, tmp_path):
    act(server, 0, "save", "good")
    shutil.copy(folder / "good", tmp_path / "outside")
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "dangling").symlink_to(tmp_path / "new")
    before = sorted(os.listdir(folder))
    names = [
        "",
        ".",
        "..",
        "../x",
        "a/b",
        str(tmp_path / "outside"),
        "a\\b",
        "C:x",
        "x:stream",
        "a\0",
        "a\n",
        "x.",
        "x ",
    ]
    names += ["NUL", "con.bin", "COM\u00b9", "a\uff0fb", "a\u2215b", "x" * 201, "一" * 67, "link", "dangling", 5, None]
    for name in names:
        for action in ("save", "restore"):
            assert refusal(server, action, name).startswith("filename: "), name
    assert (sorted(os.listdir(folder)), os.listdir(tmp_path)) == (before, ["outside"])
    assert act(server, 0, "save", "x" * 200)["filename"] == "x" * 200


def test_the_slot_and_the_action_are_checked(server):
    for path, field in [("2?action=erase", "id_slot"), ("-1?action=erase", "id_slot"), ("0?action=x", "action")]:
        assert field in server.refusal(f"/slots/{path}")["message"]


def test_an_action_waits_for_its_own_slot_alone(server):
    with ThreadPoolExecutor() as pool:
        with busy(server, 0):
            saving = pool.submit(act, server, 0, "save", "waited")
            assert act(server, 1, "erase")["n_erased"] == 0
            assert not wait([saving], 0.2).done
        assert saving.result()["filename"] == "waited"


def test_a_restore_gets_its_room_though_requests_never_stop_coming(server):
    complete(server, PROMPT, 0)
    act(server, 0, "save", "wide")
    many = {"prompt": [OTHER] * 1024, "n_predict": 100, "id_slot": 1, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/completion", json=many):
        eventually(lambda: server.get("/slots")[1]["is_processing"])
        first = server.get("/slots")[1]["id_task"]
        assert act(server, 0, "restore", "wide")["n_restored"] == 150
        assert server.get("/slots")[1]["id_task"] - first < 500
