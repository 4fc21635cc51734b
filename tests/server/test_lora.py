import pytest

import include_api as api
from tests.support import engine, tiny, tiny_adapters
from tests.support.server import serving

PROMPT = tiny.TOKENS[:20]


@pytest.fixture(scope="module")
def paths(tiny_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return [tiny_adapters.lora_gguf(folder, tiny_path, seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def running(tiny_path, paths):
    adapters = ("--lora", paths[0], "--lora-scaled", f"{paths[1]}:0.5")
    with serving(
        "-m", tiny_path, *adapters, "-c", 256, "-np", 2, "-t", 1, "--slot-save-path", paths[0].parent
    ) as server:
        server.at_start = server.get("/lora-adapters")
        yield server


@pytest.fixture
def server(running):
    assert running.http.post("/lora-adapters", json=running.at_start).json() == {"success": True}
    return running


@pytest.fixture(scope="module")
def expected(tiny_model, paths):
    """The library's best log probability, under these scales."""

    def compute(*scales):
        ctx = engine.context(tiny_model)
        api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(tiny_model, path) for path in paths], scales)
        return pytest.approx(engine.log_softmax(engine.decode_all(ctx, PROMPT)[-1]).max(), abs=1e-5)

    return compute


def complete(server, **fields):
    """How many tokens came from the cache, and the best log probability."""
    reply = server.post("/completion", prompt=PROMPT, n_predict=1, n_probs=1, temperature=0, id_slot=0, **fields)
    return reply["timings"]["cache_n"], reply["completion_probabilities"][0]["logprob"]


def test_the_default_scales_can_be_changed(server, paths, expected):
    listed = [(entry["id"], entry["path"], entry["scale"]) for entry in server.get("/lora-adapters")]
    assert listed == [(0, str(paths[0]), 1), (1, str(paths[1]), 0.5)]
    assert complete(server)[1] == expected(1, 0.5)
    server.http.post("/lora-adapters", json=[{"id": 1, "scale": -2}])
    assert [entry["scale"] for entry in server.get("/lora-adapters")] == [0, -2]
    assert complete(server) == (0, expected(0, -2))


def test_a_requests_own_scales_are_for_it_alone(server, expected):
    complete(server)
    assert complete(server, lora=[{"id": 0, "scale": 0.25}]) == (0, expected(0.25, 0))
    assert complete(server, lora=[]) == (0, expected(0, 0))
    assert complete(server) == (0, expected(1, 0.5))


def test_a_scale_that_overflows_is_refused_and_harms_no_later_request(server, expected):
    error = server.refusal("/completion", prompt=PROMPT, n_predict=1, lora=[{"id": 0, "scale": 1e6}])
    assert error["message"].startswith("lora: ")
    assert complete(server) == (0, expected(1, 0.5))


@pytest.mark.parametrize("body", [{}, [{"id": 2, "scale": 1}], [{"id": 0, "scale": "1"}], [{"scale": 1}], [3]])
def test_bad_scales_change_nothing(server, body):
    assert server.http.post("/lora-adapters", json=body).status_code == 400
    assert server.get("/lora-adapters") == server.at_start


def test_a_slot_is_restored_only_under_its_own_adapters(server, expected):
    own, restore = [{"id": 0, "scale": 3}], "/slots/0?action=restore"
    complete(server)
    server.post("/slots/0?action=save", filename="default")
    complete(server, lora=own)
    server.post("/slots/0?action=save", filename="own")
    assert server.post(restore, filename="own")["n_restored"] == 20
    server.post(restore, filename="default")
    assert "other adapters" in server.refusal(restore, filename="own")["message"]
    assert "other adapters" in server.refusal(restore, filename="default", lora=own)["message"]
    assert complete(server) == (19, expected(1, 0.5))
    server.post(restore, filename="own", lora=own)
    assert complete(server, lora=own) == (19, expected(3, 0))
    server.post(restore, filename="own")
    assert complete(server) == (0, expected(1, 0.5))
