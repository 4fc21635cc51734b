import re

import pytest

from tests.mpi.launching import output, scenario
from tests.support import encoder_models, tiny_adapters
from tests.support.architectures import CASES


@pytest.mark.parametrize("n_ranks", [1, 2, 3])
def test_logits_have_the_bits_of_one_process(smol_path, file_of, n_ranks):
    output((n_ranks, scenario("same_logits", smol_path, file_of("qwen35"), file_of("jamba"))))


def test_every_architecture_can_be_split(file_of):
    output((2, scenario("same_logits", *map(file_of, [*CASES, *encoder_models.DECODERS]))))


def test_pipelined_aborted_and_concurrent_batches(file_of):
    output((3, scenario("pipelines", *map(file_of, ["gemma3", "qwen35", "granitehybrid"]))))


def test_a_rank_has_its_own_threads_for_prompts_and_for_tokens(tiny_path):
    assert re.findall(r"threads (\d+)", output((2, scenario("own_threads", tiny_path)))) == ["7", "5"]


def test_only_ranks_on_one_device_divide_its_memory():
    output((4, scenario("sharing_memory")))


def test_memory_operations_and_saved_state(file_of):
    output((3, scenario("memory", *map(file_of, ["llama", "gemma3", "qwen35", "granitehybrid"]))))


def test_adapters_embeddings_and_empty_shares(tiny_path, tmp_path):
    output((2, scenario("extras", tiny_path, tiny_adapters.lora_gguf(tmp_path, tiny_path))))


def test_only_activations_travel(smol_path):
    output((3, scenario("traffic", smol_path)))


def test_a_rank_frees_what_rank_0_lets_go(smol_path):
    assert re.findall(r"kept (\d+)", output((2, scenario("freeing", smol_path))))[-1] == "0"
