from itertools import permutations

import pytest

from pyllama.common.hub.choice import choose_gguf, choose_mtp_layer

SIDE_FILES = [
    "eagle3-owl-{}.gguf",
    "dflash-owl-{}.gguf",
    "dspark-owl-{}.gguf",
    "mtp-owl-{}.gguf",
    "owl-mtp-{}.gguf",
    "owl-dspark-{}.gguf",
    "owl.mmproj-{}.gguf",
    "owl-MTP-{}.gguf",
    "owl-DFlash2-{}.gguf",
    "owl-EAGLE3-{}.gguf",
    "owl-draft-{}.gguf",
    "MTP/owl-{}.gguf",
    "speculative/owl-{}.gguf",
    "vocoder-owl-{}.gguf",
    "tokenizer-owl-{}.gguf",
    "imatrix-owl-{}.gguf",
]


@pytest.mark.parametrize("pattern", SIDE_FILES)
@pytest.mark.parametrize("knows_sizes", [False, True])
def test_a_side_file_is_never_the_model(pattern, knows_sizes):
    sizes = {"owl-MXFP4.gguf": 12_000, pattern.format("Q8_0"): 900, pattern.format("Q4_K_M"): 500}
    for files in permutations(sizes):
        found = [choose_gguf(files, quant, sizes if knows_sizes else None) for quant in (None, "mxfp4", "Q8_0")]
        assert found == ["owl-MXFP4.gguf", "owl-MXFP4.gguf", None]


@pytest.mark.parametrize(
    "name", ["owl-MTP-Q4_K_M", "draft-owl-Q4_K_M", "owl-nomtp-Q4_K_M", "Eagle-7B", "Owl-Flash-F16"]
)
def test_a_model_may_have_such_a_word_in_its_name(name):
    assert choose_gguf(["mmproj-F16.gguf", "mtp-owl-Q8_0.gguf", f"{name}.gguf"], None) == f"{name}.gguf"


def test_a_model_with_its_mtp_layer_inside_is_told_from_the_layer_by_its_size():
    shards = {f"owl-MTP-Q4_K_M-0000{n}-of-00003.gguf": 1500 for n in (1, 2, 3)}
    sizes = {"owl-MTP-BF16.gguf": 2500, **shards, "owl-Q8_0.gguf": 8000}
    assert [choose_gguf(list(sizes), quant, sizes) for quant in (None, "BF16")] == [min(shards), None]


def test_an_mtp_layer_is_found_by_the_middle_of_its_name():
    files = ["owl-mtp-BF16.gguf", "owl-mtp-Q8_0.gguf", "Q6_K/owl-Q6_K.gguf"]
    assert choose_mtp_layer(files, choose_gguf(files, None)) == "owl-mtp-Q8_0.gguf"
