import json
import shutil
import signal

import pytest

from tests.mpi.launching import output, started
from tests.support import commands, engine
from tests.support.commands import command
from tests.support.server import Server, serving


def test_llama_cli_says_the_same_from_each_ranks_own_copy(smol_path, tmp_path):
    flags = "-p", "Why is the sky blue?", "-n", 12, "--temp", 0, "-st", "-t", 1, "--spec-type", "ngram-simple"
    copy = shutil.copy(smol_path, tmp_path / "copy.gguf")
    groups = [(1, command("llama-cli", "--mpi", "-m", path, *flags)) for path in (smol_path, copy)]
    assert output(*groups) == commands.output("llama-cli", "-m", smol_path, *flags)


@pytest.mark.parametrize(
    ("tool", "flags"),
    [
        ("llama-perplexity", ["-f", "TEXT", "-c", 32, "--chunks", 2]),
        ("llama-embedding", ["-p", "one\ntwo words", "--pooling", "mean", "--no-mmap"]),
        ("llama-completion", ["-p", "one", "-n", 8, "--temp", 0, "-md", "WHOLE", "-tb", 1]),
    ],
)
def test_a_tool_says_the_same_of_a_model_in_shards(tiny_path, tmp_path, tool, flags):
    paths = {"TEXT": commands.ROOT / "README.md", "WHOLE": tiny_path}
    flags = "-m", engine.split(tiny_path, tmp_path / "part", 5)[0], "-t", 1, *(paths.get(one, one) for one in flags)
    expected = commands.output_here(tool, *flags)
    assert expected
    assert output((2, command(tool, "--mpi", "-ts", "1,1", *flags))) == expected


def test_llama_imatrix(tiny_path, tmp_path):
    flags = "-m", tiny_path, "-f", commands.ROOT / "README.md", "-c", 32, "--chunks", 2, "-t", 1, "-o"
    commands.output_here("llama-imatrix", *flags, tmp_path / "whole.gguf")
    output((2, command("llama-imatrix", "--mpi", "-ts", "1,1", *flags, tmp_path / "split.gguf")))
    assert (tmp_path / "split.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_llama_bench(tiny_path):
    flags = "--mpi", "-m", tiny_path, "-p", 8, "-n", 2, "-r", 1, "-t", 1, "-ts", "1/1,0/1", "-dev", "auto", "-o", "json"
    rows = json.loads(output((2, command("llama-bench", *flags))))
    assert [(row["backends"], row["n_gpu_layers"], row["n_prompt"]) for row in rows] == [
        ("MPI", 99, n_prompt) for n_prompt in (8, 0, 8, 0)
    ]
    assert rows[0]["gpu_info"].startswith("rank 1 on ")


def test_llama_server_answers_saves_slots_and_stops(smol_path, tmp_path):
    def session(server):
        request = {"prompt": "One, two, three,", "n_predict": 8, "temperature": 0, "id_slot": 0}
        text = server.post("/completion", **request)["content"]
        saved = server.post("/slots/0?action=save", filename="slot")["n_saved"]
        server.post("/slots/0?action=erase")
        assert server.post("/slots/0?action=restore", filename="slot")["n_restored"] == saved
        return text, server.post("/completion", **request)["content"], (tmp_path / "slot").read_bytes()

    flags = "-m", smol_path, "-c", 256, "-t", 1, "--slot-save-path", tmp_path
    with serving(*flags) as server:
        expected = session(server)
    with started((3, command("llama-server", "--mpi", "--port", 0, *flags))) as job:
        server = Server(job.process, job.log_path)
        with server.http:
            assert session(server) == expected
        job.process.send_signal(signal.SIGTERM)
        job.status(60)
        assert "Traceback" not in job.log, job.log
        assert "pyllama: error" not in job.log, job.log
