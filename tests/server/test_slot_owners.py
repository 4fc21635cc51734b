"""What one API key sent is never saved, restored, replaced, erased or shown through another."""

import pytest

from tests.support import tiny
from tests.support.server import serving

PROMPT = tiny.TOKENS[:40]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def running(tiny_path, folder):
    with serving("-m", tiny_path, "-c", 256, "-np", 2, "--api-key", "a,b", "--slot-save-path", folder) as server:
        yield server


@pytest.fixture
def using(running):
    """Slot 0 holds key a's prompt, which is also in the file `a`."""

    def use(key):
        running.http.headers["x-api-key"] = key
        return running

    for key, slot in ("a0", "a1", "b0", "b1"):
        use(key).post(f"/slots/{slot}?action=erase")
    use("a").post("/completion", prompt=PROMPT, n_predict=1, id_slot=0)
    use("a").post("/slots/0?action=save", filename="a")
    return use


def cached(server):
    return server.post("/completion", prompt=PROMPT, n_predict=1, id_slot=1)["timings"]["cache_n"]


def test_another_key_cannot_save_erase_or_see_a_slot(using, folder):
    assert "another API key" in using("b").refusal("/slots/0?action=save", 403, filename="taken")["message"]
    assert not (folder / "taken").exists()
    assert using("b").post("/slots/0?action=erase")["n_erased"] == 0
    assert ["params" in using(key).get("/slots")[0] for key in "ab"] == [True, False]
    assert cached(using("a")) == len(PROMPT) - 1


def test_another_key_cannot_restore_or_replace_a_file(using, folder):
    saved = (folder / "a").read_bytes()
    assert "another API key" in using("b").refusal("/slots/1?action=restore", filename="a")["message"]
    assert "this API key" in using("b").refusal("/slots/1?action=save", filename="a")["message"]
    assert (folder / "a").read_bytes() == saved


def test_a_restored_slot_serves_its_own_key_alone(using):
    using("a").post("/slots/0?action=erase")
    assert using("a").post("/slots/0?action=restore", filename="a")["n_restored"] == len(PROMPT)
    assert [cached(using(key)) for key in "ba"] == [0, len(PROMPT) - 1]


def test_restoring_into_another_keys_slot_moves_its_cache_to_an_empty_one(using):
    using("b").post("/completion", prompt=PROMPT[::-1], n_predict=1, id_slot=1)
    using("b").post("/slots/1?action=save", filename="b")
    using("b").post("/slots/1?action=erase")
    assert using("b").post("/slots/0?action=restore", filename="b")["n_restored"] == len(PROMPT)
    assert cached(using("a")) == len(PROMPT) - 1


def test_a_slot_is_not_saved_over_another_kind_of_file(using, folder):
    (folder / "notes.txt").write_text("mine")
    assert "notes.txt: it exists" in using("a").refusal("/slots/0?action=save", filename="notes.txt")["message"]
    assert (folder / "notes.txt").read_text() == "mine"
