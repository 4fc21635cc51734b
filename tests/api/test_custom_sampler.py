import numpy as np
import pytest

import include_api as api
from tests.core.test_sampling import apply
from tests.support import engine
from tests.support.sampler_cases import chain_of


def ban_seen(smpl, cur_p):
    for i in range(cur_p.size):
        if cur_p.id[i] in smpl.ctx:
            cur_p.logit[i] = -np.inf


def never_twice(**changes):
    callbacks = {
        "name": lambda smpl: b"never-twice",
        "accept": lambda smpl, token: smpl.ctx.append(token),
        "apply": ban_seen,
        "reset": lambda smpl: smpl.ctx.clear(),
        "clone": lambda smpl: api.llama_sampler_init(smpl.iface, smpl.ctx.copy()),
    }
    return api.llama_sampler_init(api.llama_sampler_i(**callbacks | changes), [])


def only(apply, ctx=None):
    return api.llama_sampler_init(api.llama_sampler_i(apply=apply), ctx)


def joined(*samplers):
    chain = chain_of([])
    for sampler in samplers:
        api.llama_sampler_chain_add(chain, sampler)
    return chain


@pytest.fixture
def ctx(tiny_model):
    ctx = engine.context(tiny_model)
    engine.decode_all(ctx, [1, 2, 3])
    return ctx


def test_edits_in_place_count_but_do_not_reach_the_context(ctx):
    before = api.llama_get_logits_ith(ctx, -1).copy()
    chain = joined(never_twice(), api.llama_sampler_init_greedy())
    assert [api.llama_sampler_sample(chain, ctx, -1) for _ in range(3)] == np.argsort(-before)[:3].tolist()
    np.testing.assert_array_equal(api.llama_get_logits_ith(ctx, -1), before)
    api.llama_sampler_reset(chain)
    assert api.llama_sampler_sample(chain, ctx, -1) == before.argmax()


def test_it_can_rewrite_shorten_and_select(ctx):
    def pick(smpl, cur_p):
        cur_p.id[1], cur_p.p[:], cur_p.size, cur_p.selected = 42, 0.5, 2, 1

    assert api.llama_sampler_sample(only(pick), ctx, -1) == 42
    seen = []
    api.llama_sampler_sample(joined(only(lambda _, cur_p: seen.append(cur_p.id[1] + cur_p.p[1])), only(pick)), ctx, -1)
    assert seen == [1]


def test_an_order_that_it_spoils_is_not_trusted():
    def raise_last(smpl, cur_p):
        cur_p.logit[-1] += 10

    chain = joined(api.llama_sampler_init_top_k(3), only(raise_last), api.llama_sampler_init_top_k(1))
    assert apply(chain, [0.0, 1.0, 2.0, 3.0]).id.tolist() == [1]


def test_an_array_of_its_own_is_not_taken_over():
    def replace(smpl, cur_p):
        cur_p.logit = smpl.ctx

    own = np.ones(2, np.float32)
    left = apply(only(replace, own), [0.0, 0.0])
    own += 1
    assert left.logit.tolist() == [1, 1]


def test_a_cloned_chain_has_its_own_state_and_each_is_freed_once():
    freed = []
    inner = never_twice(free=lambda smpl: freed.append((api.llama_sampler_name(smpl), smpl.ctx)))
    chain = joined(joined(inner), api.llama_sampler_init_dist(7))
    api.llama_sampler_accept(chain, 5)
    clone = api.llama_sampler_clone(chain)
    api.llama_sampler_accept(clone, 6)
    assert api.llama_sampler_chain_get(api.llama_sampler_chain_get(clone, 0), 0).ctx == [5, 6]
    assert (api.llama_sampler_get_seed(clone), api.llama_sampler_get_seed(inner)) == (7, api.LLAMA_DEFAULT_SEED)
    api.llama_sampler_free(chain)
    api.llama_sampler_free(clone)
    with pytest.raises(api.HandleError, match="freed"):
        api.llama_sampler_free(inner)
    assert freed == [("never-twice", [5]), ("never-twice", [5, 6])]


def test_a_free_callback_that_raises_does_not_stop_the_others():
    freed = []
    chain = joined(never_twice(free=lambda smpl: 1 / 0), never_twice(free=freed.append))
    with pytest.raises(ZeroDivisionError):
        api.llama_sampler_free(chain)
    assert ["freed" in repr(smpl) for smpl in (*freed, chain)] == [True, True]


def test_only_apply_is_needed():
    sampler = only(lambda smpl, cur_p: None)
    api.llama_sampler_accept(sampler, 1)
    api.llama_sampler_reset(sampler)
    clone = api.llama_sampler_clone(sampler)
    assert (api.llama_sampler_name(clone), clone.iface, clone is sampler) == ("custom", sampler.iface, False)


def test_one_that_a_context_holds_runs_until_it_is_freed(ctx):
    sampler = only(lambda smpl, cur_p: setattr(cur_p, "selected", 9))
    api.llama_set_sampler(ctx, 0, sampler)
    engine.decode_all(ctx, [4])
    assert api.llama_get_sampled_token_ith(ctx, -1) == 9
    api.llama_sampler_free(sampler)
    with pytest.raises(api.HandleError, match="freed"):
        engine.decode_all(ctx, [5])


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: only(None), api.ArgumentError, "needs an apply"),
        (lambda: never_twice(name="text"), api.ArgumentError, "name must be a function"),
        (lambda: api.llama_sampler_init({"apply": print}, None), api.ArgumentError, "llama_sampler_i"),
        (lambda: api.llama_sampler_clone(never_twice(clone=None)), api.UnsupportedError, "clone callback"),
        (lambda: api.llama_sampler_clone(never_twice(clone=lambda smpl: smpl)), api.HandleError, "a new"),
        (lambda: api.llama_sampler_clone(never_twice(clone=lambda smpl: None)), api.HandleError, "a new"),
        (lambda: apply(only(lambda _, cur_p: setattr(cur_p, "size", 2)), [1.0]), api.ArgumentError, "size must"),
        (lambda: apply(only(lambda _, cur_p: setattr(cur_p, "logit", [])), [1.0]), api.ArgumentError, "shapes"),
    ],
)
def test_misuse_is_refused(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()
