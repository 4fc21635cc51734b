import logging
import os
import re

import numpy as np
import pytest

import include_api as api
from pyllama.convert.quantize.imatrix_file import Importance, ImportanceMatrix, write_importance
from pyllama.errors import ArgumentError, LlamaError
from pyllama.ggml import GgmlType, GgufFile, constant
from pyllama.progress import Progress
from tests.support import commands, engine, tiny

DOWN = "blk.1.ffn_down.weight"
FOUR_BIT_ERROR = 0.08  # 16 levels over 4.1 deviations, the usual range of 32 normal values, give 0.079


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Only ffn_down has rows that K blocks divide."""
    sizes = {"intermediate_size": 256, "num_hidden_layers": 3}
    return engine.tiny_gguf(tmp_path_factory.mktemp("wide"), type=GgmlType.F16, sizes=sizes)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def importance_file(model, folder, **changes):
    """`changes` replaces the entry for DOWN."""
    rng = np.random.default_rng(0)
    matrices = {name: t for name, t in GgufFile(model).tensors.items() if name.startswith("blk") and len(t.shape) == 2}
    sums = {name: np.exp(rng.normal(0, 2, t.shape[1])) for name, t in matrices.items()}
    sums[DOWN] = changes.get("down", sums[DOWN])
    entries = {n: Importance(np.float32([s]), np.array([4])) for n, s in sums.items() if s is not None}
    write_importance(folder / "importance.gguf", ImportanceMatrix(entries, ["some/text.txt"], 2, 2))
    return folder / "importance.gguf"


def data(path, name):
    return GgufFile(path).tensors[name].buffer.read().tobytes()


def test_narrow_rows_fall_back_and_the_summary_has_the_real_bits(model, out):
    summary = commands.output_here("llama-quantize", model, out, "q4_k_m", 1)
    file = GgufFile(out)
    assert {t.type.name for t in file.tensors.values()} == {"F32", "Q4_K", "Q6_K", "Q5_0", "Q8_0"}
    assert file.metadata["general.file_type"] == 15
    bits = 8 * sum(t.nbytes for t in file.tensors.values()) / sum(t.size for t in file.tensors.values())
    assert re.search(rf"quant size = .* \({bits:.2f} bits a weight\)\n19 of 30 tensors", summary)
    for name, original in GgufFile(model).tensors.items():
        assert engine.relative_error(file.tensors[name].numpy(), original.numpy().astype(np.float32)) < FOUR_BIT_ERROR


def test_the_tool_the_function_and_a_folder_give_one_result(model, out, tmp_path):
    (tmp_path / "in.gguf").write_bytes(model.read_bytes())
    commands.output_here("llama-quantize", tmp_path / "in.gguf", "2")
    assert api.llama_model_quantize(model, out, api.llama_model_quantize_params(ftype=api.LLAMA_FTYPE_MOSTLY_Q4_0)) == 0
    assert out.read_bytes() == (tmp_path / "ggml-model-Q4_0.gguf").read_bytes()
    api.llama_model_quantize(model.parent / "llama", out, api.llama_model_quantize_default_params())
    assert (
        out.read_bytes()
        == engine.tiny_gguf(
            tmp_path, type=GgmlType.Q8_0, sizes={"intermediate_size": 256, "num_hidden_layers": 3}
        ).read_bytes()
    )


def test_a_dry_run_writes_nothing(model, out):
    assert "->    Q6_K" in commands.output_here("llama-quantize", "--dry-run", model, out, "Q6_K")
    api.llama_model_quantize(model, out, api.llama_model_quantize_params(dry_run=True))
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_the_output(model, out, link):
    before = model.read_bytes()
    if link:
        link(model, out)
    assert "it is the input" in commands.refusal_here("llama-quantize", model, out if link else model, "Q8_0")
    assert model.read_bytes() == before


def test_nor_is_another_shard_or_the_importance_matrix(model, tmp_path):
    shards, importance = engine.split(model, tmp_path / "m", 12), importance_file(model, tmp_path)
    assert "it is the input" in commands.refusal_here("llama-quantize", shards[0], shards[2], "Q8_0")
    assert "it is the input" in commands.refusal_here(
        "llama-quantize", "--keep-split", shards[0], tmp_path / "m", "Q8_0"
    )
    assert "it is the input" in commands.refusal_here(
        "llama-quantize", "--imatrix", importance, model, importance, "Q4_0"
    )


def test_an_older_output_survives_a_full_disk(model, out):
    pytest.importorskip("resource")
    commands.output_here("llama-quantize", model, out, "Q8_0")
    out.write_bytes(b"GGUF, older")
    source = """
        import resource, sys
        from pyllama_tools.quantize import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        sys.exit(main(sys.argv[1:]))
    """
    done = commands.script(source, model, out, "Q8_0")
    assert done.returncode == 1
    assert f"cannot write {out}: File too large" in done.stderr.decode()
    assert {path: path.read_bytes() for path in out.parent.iterdir()} == {out: b"GGUF, older"}


def test_older_shards_survive_ctrl_c_in_the_last_one(model, tmp_path, caplog):
    def interrupt(record):
        if isinstance(record.msg, Progress) and record.msg.total and record.msg.done > 0.95 * record.msg.total:
            raise KeyboardInterrupt

    first = engine.split(model, tmp_path / "in", 12)[0]
    engine.split(model, tmp_path / "out", 12)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    caplog.set_level(logging.INFO, "pyllama.progress")
    with caplog.filtering(interrupt), pytest.raises(KeyboardInterrupt):
        api.llama_model_quantize(first, tmp_path / "out", api.llama_model_quantize_params(keep_split=True))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_shards_are_kept_or_joined(model, out, tmp_path):
    shards = engine.split(model, tmp_path / "in", 12)
    commands.output_here("llama-quantize", "--keep-split", shards[1], tmp_path / "q.gguf", "Q8_0")
    commands.output_here("llama-quantize", shards[0], out, "Q8_0")
    made = sorted(tmp_path.glob("q-*-of-00003.gguf"))
    assert [list(GgufFile(path).tensors) for path in made] == [list(GgufFile(path).tensors) for path in shards]
    np.testing.assert_array_equal(engine.logits_of(made[0], tiny.TOKENS), engine.logits_of(out, tiny.TOKENS))
    assert "split.count" not in GgufFile(out).metadata


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (None, "has no entry for it"),
        (np.full(256, np.nan), "NaN"),
        (np.append(np.ones(255), np.inf), "infinite"),
        (-np.ones(256), "negative"),
        (np.ones(128), "has 128 values"),
    ],
)
def test_a_bad_importance_entry_is_refused_before_anything_is_written(model, out, entry, words):
    done = commands.run(
        "llama-quantize", "--imatrix", importance_file(model, out.parent, down=entry), model, out, "Q2_K_S"
    )
    assert done.returncode == 1
    assert words in done.stderr.decode().splitlines()[-1]
    assert DOWN in done.stderr.decode().splitlines()[-1]
    assert b"Writing" not in done.stderr


@pytest.mark.parametrize(("entry", "words"), [(None, "no entry for 1 tensors"), (np.zeros(256), "only zeros")])
def test_an_entry_that_says_nothing_is_warned_of(model, out, entry, words):
    done = commands.run(
        "llama-quantize", "--imatrix", importance_file(model, out.parent, down=entry), model, out, "Q4_K_S"
    )
    assert words in done.stderr.decode()
    assert engine.relative_error(*(GgufFile(path).tensors[DOWN].numpy() for path in (out, model))) < FOUR_BIT_ERROR


def test_importance_reaches_the_chosen_tensors_even_after_pruning(model, out, tmp_path):
    importance, plain, pruned = importance_file(model, tmp_path), tmp_path / "plain.gguf", tmp_path / "pruned.gguf"
    commands.output_here("llama-quantize", model, plain, "Q4_K_S")
    for flag in (["--include-weights", "ffn_down"], ["--exclude-weights", "attn"]):
        commands.output_here("llama-quantize", "--imatrix", importance, *flag, model, out, "Q4_K_S")
        assert [data(out, name) == data(plain, name) for name in (DOWN, "blk.1.attn_q.weight")] == [False, True]
    recorded = {key.rpartition(".")[2]: v for key, v in GgufFile(out).metadata.items() if key.startswith("quantize.")}
    assert recorded == {"file": "importance.gguf", "dataset": "text.txt", "entries_count": 9, "chunks_count": 2}
    commands.output_here("llama-quantize", "--imatrix", importance, "--prune-layers", "0", model, pruned, "Q4_K_S")
    assert data(pruned, "blk.0.ffn_down.weight") == data(out, DOWN)
    assert api.llama_model_n_layer(engine.load(pruned)) == 2


def test_pruning_cuts_the_keys_that_have_a_value_for_each_layer(model, out, tmp_path):
    varied = engine.rewrite(model, tmp_path / "in.gguf", {"llama.feed_forward_length": np.int32([10, 20, 30])})
    api.llama_model_quantize(varied, out, api.llama_model_quantize_params(only_copy=True, prune_layers=[1]))
    assert GgufFile(out).metadata["llama.feed_forward_length"].tolist() == [10, 30]


def test_requantizing_must_be_allowed(tiny_path, out):
    assert "--allow-requantize" in commands.refusal_here("llama-quantize", tiny_path, out, "Q4_0")
    commands.output_here("llama-quantize", "--allow-requantize", tiny_path, out, "F32")
    np.testing.assert_array_equal(*(GgufFile(path).tensors[DOWN].numpy() for path in (out, tiny_path)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_types_from_a_file_and_overridden_keys(model, out, tmp_path, encoding):
    (tmp_path / "types.txt").write_bytes(
        "[[:digit:]].ATTN_Q=nvfp4\r\nffn_(up|gate)=Q8_0 nothing=f16\r\n".encode(encoding)
    )
    overrides = ["general.name=str:a=b:c", "llama.context_length=int:77", "x=int:-5", "y=float:0.5", "z=bool:false"]
    flags = [
        "--tensor-type-file",
        tmp_path / "types.txt",
        *(word for kv in overrides for word in ("--override-kv", kv)),
    ]
    done = commands.run("llama-quantize", "--pure", *flags, model, out, "Q4_0")
    assert b"nothing applies to no tensor" in done.stderr
    file = GgufFile(out)
    assert [file.tensors[f"blk.0.{x}.weight"].type.name for x in ("attn_q", "ffn_up", "attn_k")] == [
        "NVFP4",
        "Q8_0",
        "Q4_0",
    ]
    assert [file.metadata[kv.partition("=")[0]] for kv in overrides] == ["a=b:c", 77, -5, 0.5, False]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("Q9_Z", "cannot convert to Q9_Z"),
        ("Q8_0 many", "number of threads"),
        ("IQ2_XS", "make one with llama-imatrix"),
        ("Q8_0 --prune-layers 3", "layers are 0 to 2"),
        ("Q8_0 --prune-layers 0,1,2", "all 3 layers"),
        ("Q8_0 --prune-layers one", "numbers and commas"),
        ("Q8_0 --tensor-type attn", "REGEX=TYPE"),
        ("Q8_0 --tensor-type (=f16", "no regular expression"),
        ("Q8_0 --output-tensor-type i8", "cannot be given the type i8"),
        ("Q8_0 --override-kv a=bool:yes", "KEY=int:1"),
        ("Q8_0 --override-kv general.alignment=int:3", "no power of two"),
        ("Q8_0 --override-kv general.alignment=int:3 --dry-run", "no power of two"),
        ("Q8_0 --override-kv llama.block_count=str:two", "is of type int"),
        ("Q8_0 --override-kv split.count=int:2", "cannot be overridden"),
        ("Q8_0 --include-weights attn", "need --imatrix"),
        ("COPY --tensor-type attn=f16", "changes no tensor"),
    ],
)
def test_bad_arguments_are_named(model, out, arguments, words):
    assert words in commands.refusal_here("llama-quantize", model, out, *arguments.split())
    assert not list(out.parent.iterdir())


def test_a_misspelt_type_or_a_folder_is_not_taken_for_the_output(model, tmp_path):
    assert "cannot convert to Q8_O" in commands.refusal_here("llama-quantize", model, "Q8_O", 8)
    assert "is a folder" in commands.refusal_here("llama-quantize", model, f"{tmp_path}/new/", "Q8_0")
    assert "is a folder" in commands.refusal_here("llama-gguf-split", model, f"{tmp_path}/")


def test_an_integer_given_for_a_float_key_becomes_a_float(model, out):
    commands.output_here("llama-quantize", "--override-kv", "llama.rope.freq_base=int:50000", model, out, "COPY")
    assert repr(GgufFile(out).metadata["llama.rope.freq_base"]) == "50000.0"


def test_flags_that_apply_to_nothing_are_warned_of(model, out, tmp_path):
    tied = engine.rewrite(model, tmp_path / "tied.gguf", tensors={"output.weight": None})
    flags = ("--leave-output-tensor", "--imatrix", importance_file(model, tmp_path))
    warnings = commands.run("llama-quantize", *flags, tied, out, "Q8_0").stderr.decode()
    assert re.findall(r"warning: (.*) applies to no tensor", warnings) == [
        "leaving output.weight",
        "the importance matrix",
    ]


def test_sigterm_leaves_no_partial_file(model, out):
    source = """
        import os, signal, sys
        from pyllama import progress
        from pyllama_tools import entry
        progress.report = lambda task, done=0, total=None: done and os.kill(os.getpid(), signal.SIGTERM)
        sys.exit(entry.quantize())
    """
    assert commands.script(source, model, out, "COPY").returncode == 128 + 15
    assert not list(out.parent.iterdir())


def test_a_nan_is_refused_even_in_a_tensor_that_keeps_its_type(model, out, tmp_path):
    damaged = engine.rewrite(model, tmp_path / "in.gguf", tensors={"output_norm.weight": constant(np.full(64, np.nan))})
    with pytest.raises(LlamaError, match=r"output_norm\.weight holds NaN"):
        api.llama_model_quantize(damaged, out, api.llama_model_quantize_default_params())


def test_q2_0_is_told_from_the_type_count_whose_number_it_has(model, out):
    for given, is_chosen in ((api.GGML_TYPE_Q2_0, True), (api.GGML_TYPE_COUNT, False)):
        api.llama_model_quantize(model, out, api.llama_model_quantize_params(token_embedding_type=given))
        assert (GgufFile(out).tensors["token_embd.weight"].type.name == "Q2_0") == is_chosen
    unset = api.llama_model_quantize_params(tt_overrides=[api.llama_model_tensor_override("ffn")])
    with pytest.raises(ArgumentError, match="has no type"):
        api.llama_model_quantize(model, out, unset)


@pytest.mark.parametrize(
    "fields", [{"ftype": "q4"}, {"imatrix": [1]}, {"tt_overrides": [("a", 1)]}, {"prune_layers": ["1"]}]
)
def test_fields_of_the_wrong_kind_are_refused(model, out, fields):
    with pytest.raises(ArgumentError):
        api.llama_model_quantize(model, out, api.llama_model_quantize_params(**fields))
