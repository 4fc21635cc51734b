import csv
import json
import re
import shutil

import pytest

from pyllama.api.model import core_model
from pyllama.core.running.context import Context
from tests.support import commands, forgetful
from tools.bench import timing

# Of llama.cpp build 9222, in its order.
FIELDS = """build_commit build_number cpu_info gpu_info backends model_filename model_type model_size model_n_params
n_batch n_ubatch n_threads cpu_mask cpu_strict poll type_k type_v n_gpu_layers n_cpu_moe split_mode main_gpu
no_kv_offload flash_attn devices tensor_split tensor_buft_overrides use_mmap use_direct_io embeddings no_op_offload
no_host fit_target fit_min_ctx n_prompt n_gen n_depth test_time avg_ns stddev_ns avg_ts stddev_ts samples_ns
samples_ts""".split()  # noqa: SIM905


def bench(path, *arguments):
    return commands.output_here("llama-bench", "-m", path, "-r", "2", *arguments)


def test_json_has_llama_cpps_fields_and_consistent_figures(tiny_path):
    prompt, generation = json.loads(bench(tiny_path, "-o", "json"))
    assert list(prompt) == FIELDS
    assert [(r["n_prompt"], r["n_gen"]) for r in (prompt, generation)] == [(512, 0), (0, 128)]
    assert generation["samples_ts"] == pytest.approx([128e9 / ns for ns in generation["samples_ns"]], rel=1e-4)
    assert generation["avg_ts"] == pytest.approx(sum(generation["samples_ts"]) / 2, rel=1e-4)


def test_every_combination_of_lists_and_ranges_is_run(tiny_path):
    lines = bench(tiny_path, "-p", "2-8*2", "-p", "5", "-n", "0", "-pg", "3,2", "-d", "0,9", "-t", "1-2", "-o", "jsonl")
    found = [(r["n_threads"], r["n_depth"], r["n_prompt"], r["n_gen"]) for r in map(json.loads, lines.splitlines())]
    assert found == [
        (t, d, *sizes) for t in (1, 2) for d in (0, 9) for sizes in ((2, 0), (4, 0), (8, 0), (5, 0), (3, 2))
    ]


@pytest.mark.parametrize("kind", forgetful.KINDS)
@pytest.mark.parametrize("depth", [0, 320])
def test_a_depth_is_read_once_even_where_the_cache_cannot_go_back(tiny_path, batches, kind, depth):
    test = timing.Test(512, 32, 1, "f16", "f16", False, n_prompt=256, n_gen=1, n_depth=depth)
    assert len(timing.Bench(core_model(forgetful.load(tiny_path, kind)), [test]).samples(test, 2, warm_up=True)) == 2
    assert [start for start, _, _ in batches] == [0] * bool(depth) + [depth, depth + 256] * 3


@pytest.fixture
def batches(monkeypatch):
    """Of each decode: where sequence 0 stood, its tokens' sequences, and how many asked for logits."""
    seen, decode = [], Context.decode

    def watched(context, request):
        sequences = [sequence for (sequence,) in request.sequences or [(0,)] * len(request.tokens)]
        seen.append((context.cache.pages.position_range(0)[1] + 1, sequences, sum(request.outputs or [True])))
        return decode(context, request)

    monkeypatch.setattr(Context, "decode", watched)
    return seen


def test_tests_at_one_depth_share_the_reading_of_it(tiny_path, batches):
    bench(tiny_path, "-p", "3", "-n", "1", "-d", "7", "--no-warmup")
    assert [(start, len(sequences)) for start, sequences, _ in batches] == [(0, 7), (7, 3), (7, 3), (7, 1), (7, 1)]


def test_parallel_sequences_each_get_a_token_a_step_and_all_count(tiny_path, batches):
    flags = "-p", "0", "-n", "2", "-d", "2", "-npl", "3", "--no-warmup"
    [result] = json.loads(bench(tiny_path, *flags, "-o", "json"))
    assert batches == [(0, [0, 0, 1, 1, 2, 2], 1), *[(2, [0, 1, 2], 3), (3, [0, 1, 2], 3)] * 2]
    assert result["n_parallel"] == 3
    assert result["samples_ts"] == pytest.approx([6e9 / ns for ns in result["samples_ns"]], rel=1e-4)
    assert "tg2 x3 @ d2" in bench(tiny_path, *flags)


@pytest.mark.parametrize("kind", forgetful.KINDS)
def test_every_parallel_sequence_goes_back_to_the_depth(tiny_path, kind):
    test = timing.Test(512, 32, 1, "f16", "f16", False, n_prompt=200, n_gen=1, n_depth=130, n_parallel=2)
    own = timing.Bench(core_model(forgetful.load(tiny_path, kind)), [test])
    own.samples(test, 2, warm_up=False)
    assert [own._context.cache.pages.position_range(sequence)[1] for sequence in (0, 1)] == [330, 330]


def test_markdown_names_each_test_and_shows_what_varies(tiny_path):
    table = bench(tiny_path, "-p", "4", "-n", "2", "-pg", "2,2", "-d", "3", "-ub", "2")
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    assert heading == ["model", "size", "params", "backend", "threads", "n_ubatch", "test", "t/s"]
    assert [row[5:7] for row in rows] == [["2", "pp4 @ d3"], ["2", "tg2 @ d3"], ["2", "pp2+tg2 @ d3"]]


def test_a_file_name_stays_text_in_csv(tiny_path, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "ROOT", tmp_path)
    shutil.copy(tiny_path, tmp_path / '=a,"b".gguf')
    [row] = csv.DictReader(bench('=a,"b".gguf', "-p", "2", "-n", "0", "-o", "csv").splitlines())
    assert list(row) == FIELDS[:-2]
    assert row["model_filename"] == '\'=a,"b".gguf'


@pytest.mark.parametrize(
    "arguments", ["-p 8-2", "-p 1-8*1", "-p 1-9+0", "-p x", "-t 0", "-pg 5", "-o sql", "-p 0 -n 0"]
)
def test_bad_values_are_refused(tiny_path, arguments):
    assert arguments[:2] in commands.refusal_here("llama-bench", "-m", tiny_path, *arguments.split())


def test_a_profile_goes_to_standard_error_and_its_shares_add_up(tiny_path):
    done = commands.run("llama-bench", "-m", tiny_path, "-p", "20", "-n", "0", "-r", "2", "--profile", "-o", "json")
    assert list(json.loads(done.stdout)[0]) == FIELDS
    text = done.stderr.decode()
    assert re.search(r"pp20, \d+ threads. Limits: [\d.]+ GB/s read; \d+ G multiply-adds", text)
    shares = {name: float(share) for name, share in re.findall(r"^(\S.*?) +[\d.]+ +([\d.]+)%", text, re.MULTILINE)}
    assert {"Gated Q8_0 96x64", "Attention", "Python"} < shares.keys()
    assert shares.pop("total") == 100 == pytest.approx(sum(shares.values()), abs=0.05 * len(shares))
