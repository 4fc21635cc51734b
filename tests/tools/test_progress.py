import logging

from pyllama_tools.console import run_tool

from pyllama.progress import report


def test_tasks_that_take_turns_are_each_announced_once(capsys, monkeypatch):
    def work():
        for done in range(3):
            report("Outer task", done, 3)
            report("Inner task")

    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    run_tool("tool", False, work)
    assert capsys.readouterr().err.splitlines() == ["Outer task: 0%", "Inner task"]


def test_a_logged_failure_keeps_its_traceback(capsys):
    run_tool("tool", False, lambda: logging.getLogger("pyllama.x").error("it failed", exc_info=KeyError("cause")))
    assert capsys.readouterr().err.splitlines() == ["error: it failed", "KeyError: 'cause'"]
