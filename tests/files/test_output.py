import os
import shutil
import subprocess
import sys

import pytest

import include_api as api
from pyllama.core.state.container import STATE_FILE
from pyllama.errors import OutputError
from pyllama.files import check_output, remove_stale_partials, writing
from tests.promises.writers import STORED
from tests.support import commands, engine, tiny

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")

TEXT = "Some words to read. " * 8


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def writers(tiny_path, tiny_model):
    def tool(name, *arguments):
        done = commands.run_here(name, *arguments)
        if done.returncode:
            raise OutputError(done.stderr.decode())

    reading = ("-m", tiny_path, "-p", TEXT, "-c", 16, "--chunks", 2)
    return {
        "state": lambda path: api.llama_state_save_file(engine.context(tiny_model), path, []),
        "state, cache": lambda path: tool("llama-completion", *reading[:3], "Hi", "-n", 0, "--prompt-cache", path),
        "logits": lambda path: tool("llama-perplexity", *reading, "--kl-divergence-base", path),
        "imatrix": lambda path: tool("llama-imatrix", *reading, "-o", path),
        "imatrix, dat": lambda path: tool("llama-imatrix", *reading, "-o", path, "--output-format", "dat"),
        "model": lambda path: api.llama_model_save_to_file(tiny_model, path),
        "model, quantized": lambda path: tool("llama-quantize", tiny_path, path, "COPY"),
    }


def test_an_output_replaces_only_an_empty_file_or_its_own_kind(writers, tiny_path, tmp_path):
    samples = {name: tmp_path / f"{at}.sample" for at, name in enumerate([*writers, "notes", "adapter", "mmproj"])}
    for name, write in writers.items():
        samples[name].touch()
        write(samples[name])
    samples["notes"].write_text("mine")
    for name in ("adapter", "mmproj"):
        engine.rewrite(tiny_path, samples[name], {"general.type": name})
    target = tmp_path / "target"
    for name, write in writers.items():
        for other, sample in samples.items():
            shutil.copy(sample, target)
            if name.partition(",")[0] == other.partition(",")[0]:
                write(target)
                continue
            with pytest.raises(OutputError, match=r"target.* (is not|is a GGUF file)"):
                write(target)
            assert target.read_bytes() == sample.read_bytes()


@pytest.mark.parametrize("size", [2, 30, 5000])
def test_a_cut_model_can_be_written_again(writers, tiny_path, tmp_path, size):
    (tmp_path / "m.gguf").write_bytes(tiny_path.read_bytes()[:size])
    writers["model"](tmp_path / "m.gguf")
    engine.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(("tool", "flag"), [("llama-perplexity", "--kl-divergence-base"), ("llama-imatrix", "-o")])
def test_the_output_is_checked_before_the_model_is_loaded(tiny_path, tmp_path, tool, flag):
    (tmp_path / "broken.gguf").write_bytes(b"no model")
    other = shutil.copy(tiny_path, tmp_path / "other.gguf")
    done = commands.run_here(tool, "-m", tmp_path / "broken.gguf", "-p", TEXT, flag, other)
    assert b"other.gguf: it exists, and is not" in done.stderr


def test_a_file_that_appears_during_the_writing_is_spared(tmp_path):
    with pytest.raises(OutputError, match="is not state"), writing(tmp_path / "a", STATE_FILE):
        (tmp_path / "a").write_text("mine")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "mine")]


def test_state_is_private_from_its_first_byte_and_a_model_is_not(writers, tmp_path):
    with writing(tmp_path / "a", STATE_FILE):
        assert [mode_of(path) for path in tmp_path.iterdir()] == [0o600]
    for name, mode in (("state", 0o600), ("state, cache", 0o600), ("model", 0o644)):
        writers[name](tmp_path / name)
        assert mode_of(tmp_path / name) == mode


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_replacing_keeps_the_mode_and_the_link(tiny_model, tmp_path, mode):
    (tmp_path / "store").mkdir()
    real, link = tmp_path / "store" / "real", tmp_path / "link"
    link.symlink_to("store/real")
    shutil.copy(STORED / "plain-whole-v1.state", real)
    real.chmod(mode)
    if os.geteuid() == 0:
        os.chown(real, 1234, 5678)
    before, ctx = real.stat(), engine.context(tiny_model)
    api.llama_state_save_file(ctx, link, tiny.TOKENS[:3])
    assert link.is_symlink()
    assert api.llama_state_load_file(ctx, real) == tiny.TOKENS[:3]
    assert (mode_of(real), real.stat().st_uid, real.stat().st_gid) == (mode, before.st_uid, before.st_gid)


def test_a_link_to_nothing_and_the_longest_name_are_written(tmp_path):
    (tmp_path / "link").symlink_to("n" * 255)
    with writing(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / ("n" * 255)).read_bytes() == b"new"


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="gives a file away")
def test_a_strangers_file_in_a_shared_folder_lends_no_permissions(writers, tmp_path):
    tmp_path.chmod(0o1777)
    (tmp_path / "a").touch()
    os.chown(tmp_path / "a", 1234, 1234)
    writers["state"](tmp_path / "a")
    assert (mode_of(tmp_path / "a"), (tmp_path / "a").stat().st_uid) == (0o600, 0)


WRITER = """
import pathlib, sys
from pyllama.files import writing
with writing(pathlib.Path(sys.argv[1])) as file:
    print(flush=True)
    file.write(sys.stdin.buffer.read())
"""


def test_a_killed_writers_partial_file_goes_and_a_live_ones_and_a_users_stay(tmp_path):
    own = {"notes.partial", "backup.20240101.partial", "out.partial"}
    for name in (*own, "out.0123abcd.partial"):
        (tmp_path / name).write_text("text")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": commands.ROOT}
    with (
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "killed"], **pipes) as killed,
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "live"], **pipes) as live,
    ):
        assert killed.stdout.readline() == live.stdout.readline() == b"\n"
        remove_stale_partials(tmp_path)
        assert len(os.listdir(tmp_path)) == len(own) + 3
        killed.kill()
        killed.wait()
        check_output(tmp_path / "out", {})
        live.communicate(b"whole")
    assert set(os.listdir(tmp_path)) == {*own, "live"}
    assert (tmp_path / "live").read_bytes() == b"whole"


def test_an_output_cannot_be_named_as_a_partial_file(tmp_path):
    with pytest.raises(OutputError, match="unfinished"):
        check_output(tmp_path / "a.pyllama-0123abcd.partial", {})
