import random
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import include_api as api
from pyllama import Llama, LlamaMultiTokenPrediction
from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, GenerationParams, Speculation
from pyllama.ggml import GgufFile, constant
from pyllama.runtime.model import open_mtp_layer
from tests.common.test_speculation import SAMPLING, asking, essence, priced  # noqa: F401 - a fixture
from tests.support import architectures, commands, engine, mtp
from tests.support.architectures import EXACT, TOKENS
from tests.support.mtp import READ, draft_logits, mtp_engine, read
from tests.support.server import serving


def _agreeing(tensors):
    """The blocks add little, and the MTP layer mostly passes its token on, so it is often right."""
    for name, values in tensors.items():
        values *= 0.03 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
    tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"] / 100 + np.eye(64, 128, dtype=np.float32) / 8
    tensors["mtp.pre_fc_norm_embedding.weight"] *= 0
    tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"].copy()


def _without_the_layer(tensors):
    for name in [name for name in tensors if name.startswith("mtp.")]:
        del tensors[name]


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    @cache
    def get(name="qwen35", edit=None):
        folder = architectures.write_checkpoint(tmp_path_factory.mktemp(name), name, architectures.recorded(name)[0])
        if edit:
            edit(tensors := load_file(folder / "model.safetensors"))
            save_file(tensors, folder / "model.safetensors")
        return architectures.converted(folder)

    return get


@pytest.mark.parametrize("name", [*mtp.NAMES, *mtp.ADDED])
def test_draft_logits_are_those_of_llama_cpp(file_of, tmp_path, name):
    logits = mtp.fresh_draft_logits(mtp.with_mtp_layer(tmp_path, name) if name in mtp.ADDED else file_of(name))
    with np.load(mtp.RECORDING) as recorded:
        assert engine.relative_error(logits, recorded[name]) < 2e-3


@pytest.mark.parametrize("name", ["step35", "nemotron_h_moe"])
def test_rejected_drafts_change_no_token_beyond_a_window_or_beside_recurrent_states(tmp_path, name):
    model = engine.load(mtp.with_mtp_layer(tmp_path, name))
    jobs = [(TOKENS[:count], GenerationParams(max_tokens=30)) for count in (60, 40)]
    plain = Engine(core_context(engine.context(model, n_seq_max=2, **EXACT)))
    drafting = mtp_engine(model, n_seq_max=2, **EXACT)
    for job in jobs:
        [own], [expected] = drafting.run([job]), plain.run([job])
        assert essence(own) == essence(expected)
        assert own.drafted > own.accepted


def test_a_file_of_the_layer_alone_shows_by_its_tensors_that_the_layer_is_dense(tmp_path):
    path = mtp.with_mtp_layer(tmp_path, "step35")
    others = {name: None for name in GgufFile(path).tensors if not name.startswith("blk.2.")}
    alone = engine.rewrite(path, tmp_path / "alone.gguf", {"step35.expert_layers": None}, others)
    layer = open_mtp_layer(core_model(model := engine.load(path)), api.llama_model_default_params(), alone)
    loop = Engine(core_context(engine.context(model, **EXACT)), Speculation(4, mtp_layer=layer))
    read(loop, TOKENS[:READ])
    np.testing.assert_array_equal(draft_logits(loop), mtp.fresh_draft_logits(path))


def test_draft_logits_do_not_depend_on_batches_rejected_tokens_or_a_shared_prefix(file_of):
    loop = mtp_engine(engine.load(file_of()), n_seq_max=2, n_ubatch=7, **EXACT)
    other = TOKENS[:30] + [5] * 9  # it gets a snapshot where the two part
    read(loop, other)
    drafter = loop._speculator._mtp_drafter
    assert drafter.catch_up({0: [*other, 5]}, 2)
    for wrong in ([5], [5, 6]):
        drafter.logits({0: other + wrong})
    assert [read(loop, TOKENS[:READ], slot).cached_tokens for slot in (1, 0)] == [30, READ - 1]
    for slot in range(2):
        np.testing.assert_array_equal(draft_logits(loop, slot), mtp.fresh_draft_logits(file_of()))


@pytest.mark.usefixtures("priced")
@pytest.mark.parametrize("seed", range(3))
def test_mtp_changes_no_token_however_crowded(file_of, seed):
    rng, sizes = random.Random(seed), {"n_ctx": 160, "n_seq_max": 3, "n_ubatch": 32}
    model = engine.load(file_of(edit=_agreeing))
    loop, plain = mtp_engine(model, **sizes), Engine(core_context(engine.context(model, **sizes)))
    asked = [
        (
            TOKENS[: rng.choice([1, 70])] + rng.choices(range(3, 9), k=rng.randint(0, 30)),
            GenerationParams(max_tokens=rng.randint(1, 120)),
            rng.choice(SAMPLING),
        )
        for _ in range(7)
    ]
    replies, expected = (
        each.run([asking(each, p, limits, **options) for p, limits, options in asked]) for each in (loop, plain)
    )
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert 20 < sum(reply.accepted for reply in replies) < sum(reply.drafted for reply in replies)


def test_where_drafts_do_not_pay_a_reply_only_tries_a_few(file_of, priced):  # noqa: F811
    priced(1.1)
    loop = mtp_engine(engine.load(file_of(edit=_agreeing)))
    assert [
        loop.run([asking(loop, TOKENS[:n], GenerationParams(max_tokens=40), temp=0)])[0].drafted for n in (9, 1)
    ] == [4, 4]


def test_the_layer_is_loaded_only_for_drafting_and_changes_no_logit(file_of):
    whole, bare = (engine.load(file_of(edit=edit)) for edit in (None, _without_the_layer))
    assert file_of().stat().st_size > file_of(edit=_without_the_layer).stat().st_size
    assert (api.llama_model_size(whole), api.llama_model_n_layer(whole)) == (api.llama_model_size(bare), 3)
    np.testing.assert_array_equal(*(engine.decode_all(engine.context(model), TOKENS[:9]) for model in (whole, bare)))


def test_what_cannot_draft_is_refused_by_name(file_of, tiny_model, tiny_path, tmp_path):
    cut = engine.rewrite(file_of(), tmp_path / "cut.gguf", tensors={"blk.3.nextn.hnorm.weight": None})
    for model, path, message in (
        (tiny_model, None, "this llama model has no MTP layers"),
        (engine.load(file_of(edit=_without_the_layer)), None, "this qwen35 model has no MTP layers"),
        (engine.load(file_of()), tiny_path, "its architecture is another"),
        (engine.load(cut), None, "blk.3.nextn.hnorm.weight is missing"),
    ):
        with pytest.raises(api.LlamaError, match=message):
            open_mtp_layer(core_model(model), api.llama_model_default_params(), path)


@pytest.mark.usefixtures("priced")
def test_a_damaged_layer_ends_only_the_drafting(file_of, tmp_path, caplog):
    damage = {"blk.3.nextn.enorm.weight": constant(np.full(64, np.nan, np.float32))}
    model = engine.load(engine.rewrite(file_of(), tmp_path / "damaged.gguf", tensors=damage))
    loops = mtp_engine(model), Engine(core_context(engine.context(model)))
    reply, expected = (
        loop.run([asking(loop, TOKENS[:9], GenerationParams(max_tokens=20), temp=0)])[0] for loop in loops
    )
    assert essence(reply) == essence(expected)
    assert "the MTP layer is no longer used" in caplog.text


def test_llama_and_llama_cli_draft_from_the_model_or_from_a_file_beside_it(file_of, tmp_path):
    path = file_of(edit=_agreeing)
    names = GgufFile(path).tensors
    alone, bare = (
        engine.rewrite(
            path, tmp_path / f"{own}.gguf", tensors={n: None for n in names if n.startswith("blk.3.") != own}
        )
        for own in (True, False)
    )

    def text(path, draft_model):
        with Llama(path, draft_model=draft_model) as llama:
            assert bool(llama._engine.speculation.mtp_layer) == bool(draft_model)
            return llama("a b", max_tokens=30, temperature=0)["choices"][0]["text"]

    assert (
        text(path, LlamaMultiTokenPrediction()) == text(bare, LlamaMultiTokenPrediction(3, alone)) == text(path, None)
    )
    flags = ("-no-cnv", "-p", "a b", "-n", 30, "--temp", 0, "--ignore-eos", "--show-timings")
    plain, drafted = (commands.run("llama-cli", "-m", path, *flags, "--spec-type", kind) for kind in ("none", "mtp"))
    assert (drafted.stdout, b"Drafts accepted" in drafted.stderr) == (plain.stdout, True)
    refused = commands.run("llama-cli", "-m", bare, *flags, "--spec-type", "draft-mtp")
    assert (refused.returncode, b"no MTP layers" in refused.stderr) == (1, True)


def test_the_server_says_that_it_drafts_with_the_layer(file_of):
    with serving("-m", file_of(edit=_agreeing), "--spec-type", "mtp") as server:
        assert {slot["speculative"] for slot in server.get("/slots")} == {True}
        assert server.get("/props")["default_generation_settings"]["params"]["speculative.types"] == "draft-mtp"


@pytest.mark.usefixtures("priced")
def test_drafting_goes_on_after_a_restored_state_and_a_context_shift(file_of):
    model, replies = engine.load(file_of(edit=_agreeing)), []
    saved = engine.context(model)
    engine.decode_all(saved, TOKENS[:20])
    for layer in (open_mtp_layer(core_model(model), api.llama_model_default_params()), None):
        api.llama_state_seq_set_data(ctx := engine.context(model, n_ctx=64), api.llama_state_seq_get_data(saved, 0), 0)
        loop = Engine(core_context(ctx), Speculation(4, mtp_layer=layer))
        loop.slots.adopt(loop.slots.all[0], TOKENS[:20])
        replies += loop.run([asking(loop, TOKENS[:21], GenerationParams(max_tokens=150, n_keep=4), temp=0)])
    reply, expected = replies
    assert (essence(reply), reply.cached_tokens, reply.was_shifted) == (essence(expected), 20, True)
    assert reply.accepted > 50  # more than there was room for before the first shift
