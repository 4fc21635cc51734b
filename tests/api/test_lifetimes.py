"""Handles, threads, forks, interrupts and exits."""

import _thread
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import include_api as api
from tests.support import commands, engine, tiny
from tests.support.engine import context, decode_all


def test_freed_and_wrong_handles_raise(tiny_path):
    model = engine.load(tiny_path)
    ctx, vocab = context(model), api.llama_model_get_vocab(model)
    memory = api.llama_get_memory(ctx)
    api.llama_model_free(model)
    assert api.llama_decode(ctx, api.llama_batch_get_one([5])) == 0  # a context keeps its weights
    api.llama_free(ctx)
    for misuse, words in (
        (lambda: api.llama_free(ctx), "freed"),
        (lambda: api.llama_model_free(model), "freed"),
        (lambda: api.llama_decode(ctx, api.llama_batch_get_one([5])), "freed"),
        (lambda: api.llama_memory_clear(memory, False), "freed"),
        (lambda: api.llama_vocab_bos(vocab), "freed"),
        (lambda: api.llama_n_ctx(model), "expected a llama_context"),
        (lambda: api.llama_model_n_embd(None), "expected a llama_model"),
    ):
        with pytest.raises(api.HandleError, match=words):
            misuse()


def test_logits_never_change_and_outlive_their_context(tiny_model):
    ctx = context(tiny_model)
    api.llama_decode(ctx, api.llama_batch_get_one([5]))
    logits = api.llama_get_logits_ith(ctx, -1)
    copy = logits.copy()
    api.llama_decode(ctx, api.llama_batch_get_one([6]))
    api.llama_free(ctx)
    np.testing.assert_array_equal(logits, copy)
    assert (logits.dtype, logits.flags.writeable) == (np.float32, False)


def test_a_misspelt_field_raises():
    with pytest.raises(AttributeError):
        api.llama_context_default_params().nctx = 5


def test_two_threads_on_one_context_take_turns(tiny_model):
    ctx = context(tiny_model, n_seq_max=2)
    texts = [tiny.TOKENS[:100], tiny.TOKENS[100:200]]

    def feed(sequence):
        return [
            api.llama_decode(ctx, engine.batch_of([(t, at, [sequence], True)])) for at, t in enumerate(texts[sequence])
        ]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(feed, (0, 1))) == [[0] * 100] * 2
    for sequence, text in enumerate(texts):
        np.testing.assert_array_equal(
            decode_all(ctx, [5], sequence)[0], decode_all(context(tiny_model), [*text, 5])[-1]
        )


def test_two_contexts_on_one_model_each_equal_their_solo_run(smol):
    def run(start):
        return decode_all(context(smol, n_ubatch=3), list(range(start, start + 60)))

    with ThreadPoolExecutor() as pool:
        together = list(pool.map(run, (100, 900)))
    np.testing.assert_array_equal(together, [run(100), run(900)])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_decodes_and_leaves_its_parent_alone(tiny_path):
    source = """
        import os, sys
        from tests.support.engine import *
        model = load(sys.argv[1])
        ctx = context(model)
        decode_all(ctx, [5, 6, 7])
        if (child := os.fork()) == 0:
            same = (decode_all(ctx, [8, 9]) == decode_all(context(model), [5, 6, 7, 8, 9])[3:]).all()
            api.llama_memory_clear(api.llama_get_memory(ctx), True)
            sys.exit(0 if same else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert (decode_all(ctx, [4]) == decode_all(context(model), [5, 6, 7, 4])[3:]).all()
    """
    done = commands.script(source, tiny_path)
    assert done.returncode == 0, done.stderr.decode()


def test_exiting_without_freeing_is_quiet(tiny_path):
    source = """
        import sys
        from tests.support.engine import *
        ctx = context(load(sys.argv[1]))
        decode_all(ctx, [5, 6, 7])
    """
    done = commands.script(source, tiny_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_ctrl_c_stops_a_long_prompt_within_a_micro_batch(tiny_model, monkeypatch):
    from pyllama.backends.cpu.pool import Pool

    ctx, runs, run = context(tiny_model, n_ubatch=16), [], Pool.run

    def interrupted_at_the_third(pool, plan):
        run(pool, plan)
        runs.append(plan)
        if len(runs) == 3:
            _thread.interrupt_main()

    monkeypatch.setattr(Pool, "run", interrupted_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        api.llama_decode(ctx, api.llama_batch_get_one(tiny.TOKENS))
    assert len(runs) == 3
    assert api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), 0) == 31
    np.testing.assert_array_equal(decode_all(ctx, tiny.TOKENS[32:]), decode_all(context(tiny_model), tiny.TOKENS)[32:])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_context_that_was_busy_at_a_fork_raises_in_the_child(tiny_path):
    source = """
        import os, sys, threading
        from tests.support.engine import *
        inside, forked = threading.Event(), threading.Event()
        ctx = context(load(sys.argv[1]), abort_callback=lambda _: inside.set() or not forked.wait())
        threading.Thread(target=decode_all, args=(ctx, [5])).start()
        inside.wait()
        if (child := os.fork()) == 0:
            decode_all(ctx, [6])
        forked.set()
        os.waitpid(child, 0)
    """
    assert b"HandleError: another thread was using" in commands.script(source, tiny_path).stderr
