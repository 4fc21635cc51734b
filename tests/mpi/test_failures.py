import os
import re
import signal
import time

import psutil
import pytest

from pyllama.ggml import GgufFile, constant
from tests.mpi.launching import output, refusal, scenario, started
from tests.support import engine
from tests.support.commands import command
from tests.support.server import eventually


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("rank", "number", "timeout", "words"),
    [
        (1, signal.SIGKILL, 600, "died"),
        (0, signal.SIGKILL, 600, "died"),
        (2, signal.SIGTERM, 600, "was told to stop"),
        (2, signal.SIGSTOP, 5, "has not answered for 5 seconds"),
        (0, signal.SIGSTOP, 5, "has not answered for 5 seconds"),
    ],
)
def test_a_rank_that_is_killed_or_stalls_is_named_and_ends_the_job(smol_path, rank, number, timeout, words):
    with started((3, scenario("generating", smol_path, timeout))) as job:
        job.wait_for("generating")
        ranks = [psutil.Process(job.pid(one)) for one in range(3)]
        assert all(job.process.pid in [parent.pid for parent in one.parents()] for one in ranks)
        os.kill(job.pid(rank), number)
        assert job.status(120) != 0
        assert re.search(rf"pyllama: error: rank {rank} on \S+ {words}", job.log), job.log
        assert set(re.findall(r"pyllama: error: rank (\d)", job.log)) == {str(rank)}, job.log
        eventually(lambda: all(map(is_gone, ranks)))


def test_a_rank_that_hangs_in_its_work_ends_the_job(tiny_path):
    assert re.search(r"rank 1 on \S+ has been stuck in one step", refusal((2, scenario("stuck", tiny_path))))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("disk", "has been stuck in one step"),
        ("exit", r"has stopped serving \(SystemExit: 129\)"),
        ("cut", "has not answered for 4 seconds, as seen from rank 2"),
    ],
)
def test_a_rank_that_cannot_open_its_file_or_go_on_or_reach_the_next_is_named(tiny_path, name, words):
    assert re.search(rf"error: rank 1 on \S+ {words}", refusal((3, scenario("mishap", name, tiny_path))))


def test_a_rank_that_never_joins_ends_the_job():
    assert "not every rank has joined in 2 seconds" in refusal((1, scenario("joining")), (1, ["sleep", 1000]))


def test_any_failure_to_find_a_device_is_raised_on_every_rank():
    output((2, scenario("broken_driver")))


def test_the_job_ends_although_a_result_was_never_read(tiny_path):
    output((3, scenario("unread_result", tiny_path)))


def test_a_forked_process_is_refused(tiny_path):
    output((2, scenario("forked", tiny_path)))


def test_a_failed_batch_is_raised_on_rank_0_and_changes_nothing(smol_path):
    output((3, scenario("failing_run", smol_path)))


def test_idle_ranks_sleep_and_outlast_the_timeout(tiny_path, tmp_path):
    with started((2, scenario("idle", tiny_path, tmp_path / "stop"))) as job:
        job.wait_for("idle")
        ranks = [psutil.Process(job.pid(rank)) for rank in range(2)]
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(5)
        used = [sum(rank.cpu_times()[:2]) - start for rank, start in zip(ranks, before, strict=True)]
        (tmp_path / "stop").touch()
        assert job.status() == 0, job.log
    assert max(used) < 0.5


def test_a_rank_with_another_model_or_none_is_named(tiny_path, tmp_path):
    name = "blk.1.ffn_norm.weight"
    changed = {name: constant(GgufFile(tiny_path).tensors[name].numpy() + 1, name=name)}
    other = engine.rewrite(tiny_path, tmp_path / "other.gguf", tensors=changed)

    def log(path, *flags):
        groups = [(1, command("llama-completion", "--mpi", "-p", "hi", "-m", one)) for one in (tiny_path, path)]
        return refusal(groups[0], (1, [*groups[1][1], *flags]))

    assert re.search(r"error: .*rank 1 on \S+: its \S+other.gguf is not the same model", log(other))
    assert re.search(r"error: .*rank 1 on \S+: .*absent.gguf", log(tmp_path / "absent.gguf"))
    assert re.search(r"error: rank 1 on \S+: there is no device 'GPU7'", log(tiny_path, "--device", "GPU7"))
