"""Top candidates chosen on the device."""

import numpy as np
import pytest

import include_api as api
from pyllama.backends.gpu.backend import GpuBackend
from tests.support import engine
from tests.support import top_candidates as cases
from tests.support.sampler_cases import DIST, chain_of


@pytest.mark.parametrize(("width", "k"), cases.SHAPES)
def test_the_kernels_sort_as_python_does(device, width, k):
    cases.check(GpuBackend(device.library), cases.hard_rows(width), k)


def test_a_vocabulary_with_more_lists_than_a_group_has_threads(device):
    cases.check(GpuBackend(device.library), cases.hard_rows(262_208)[1:2], 128)


def test_tokens_are_those_that_whole_rows_give_and_only_candidates_come_back(tmp_path, device, monkeypatch):
    model = engine.load(cases.write_model(tmp_path), devices=[device], n_gpu_layers=99)
    driver, sizes, steps = device.library.driver, [], [("penalties", 64, 1.2, 0.0, 0.0), ("top_k", 40), DIST]
    download = driver.download
    monkeypatch.setattr(driver, "download", lambda out, source: (sizes.append(out.nbytes), download(out, source)))

    def tokens(sample):
        ctx, chain, new, picked = engine.context(model, n_ctx=64), chain_of(steps), [300, 301, 302], []
        for _ in range(6):
            assert api.llama_decode(ctx, api.llama_batch_get_one(new)) == 0
            picked += (new := [sample(chain, ctx)])
        return picked, api.llama_get_logits_ith(ctx, -1)

    own, last = tokens(lambda chain, ctx: api.llama_sampler_sample(chain, ctx, -1))
    assert sizes == [8 * 128] * 6 + [4 * cases.N_VOCAB]
    expected, whole = tokens(lambda chain, ctx: chain._target.sample(api.llama_get_logits_ith(ctx, -1)))
    assert own == expected
    np.testing.assert_array_equal(last, whole)
