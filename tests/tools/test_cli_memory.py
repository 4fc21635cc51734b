"""Context shift, cache types and the prompt cache, through llama-cli."""

import pytest

import include_api as api
from tests.support import commands, engine, probes

RAW = ("--no-display-prompt", "-s", "1", "--ignore-eos")


def complete(*arguments):
    return commands.output_here("llama-completion", *RAW, *arguments)


def saved_tokens(model, path):
    return api.llama_state_load_file(engine.context(model, n_ctx=2048), path)


@pytest.mark.parametrize("type", ["f16", "q8_0"])
def test_a_shifting_context_goes_on_past_its_size(smol_path, type):
    flags = ("-m", smol_path, "-p", "1, 2, 3, 4,", "--temp", "0", "-c", "64", "-n", "110", "-ctk", type, "-ctv", type)
    assert ", ".join(map(str, range(5, 28))) in complete(*flags, "--context-shift", "--keep", "4")


@pytest.mark.parametrize("flags", [(), ("--context-shift", "-n", "-2")])
def test_without_shifting_an_unlimited_reply_ends_with_the_context(tiny_path, flags):
    done = commands.run("llama-completion", "-m", tiny_path, "-p", "a", "-c", "64", *RAW, *flags)
    assert (done.returncode, b"context is full" in done.stderr) == (0, True)


def test_a_prompt_cache_gives_a_cold_runs_reply_to_any_prompt(tiny_path, tiny_model, tmp_path):
    cache, vocab = tmp_path / "cache.bin", api.llama_model_get_vocab(tiny_model)
    base, longer = probes.PROSE[:100], probes.PROSE[:150]
    for prompt, kept in ((base, base), (base, base), (probes.PROSE[:100].rpartition(" ")[0], base), (longer, longer)):
        flags = ("-m", tiny_path, "-p", prompt, "-n", "12")
        assert complete(*flags, "--prompt-cache", cache) == complete(*flags)
        assert saved_tokens(tiny_model, cache) == api.llama_tokenize(vocab, kept, True, True)
    before = cache.read_bytes()
    complete("-m", tiny_path, "-p", "other", "-n", "5", "--prompt-cache", cache, "--prompt-cache-ro")
    assert cache.read_bytes() == before
    complete("-m", tiny_path, "-p", "other", "-n", "5", "--prompt-cache", cache, "--prompt-cache-all")
    assert len(saved_tokens(tiny_model, cache)) == len(api.llama_tokenize(vocab, "other", True, True)) + 4


def test_a_cut_or_foreign_prompt_cache_is_refused_and_kept(tiny_path, smol_path, tmp_path):
    cache = tmp_path / "cache.bin"
    complete("-m", tiny_path, "-p", "hello", "-n", "1", "--prompt-cache", cache)
    for model, data in ((smol_path, cache.read_bytes()), (tiny_path, cache.read_bytes()[:-40])):
        cache.write_bytes(data)
        assert "cache.bin" in commands.refusal_here("llama-completion", "-m", model, "-p", "a", "--prompt-cache", cache)
        assert cache.read_bytes() == data


def test_a_shift_does_not_empty_the_prompt_cache(tiny_path, tiny_model, tmp_path):
    flags = ("-m", tiny_path, "-p", "xyz", "-c", "32", "--prompt-cache", tmp_path / "cache.bin")
    complete(*flags, "-n", "60", "--prompt-cache-all", "--context-shift")
    assert len(saved_tokens(tiny_model, tmp_path / "cache.bin")) == 3
