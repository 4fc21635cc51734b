"""Keeps pytest going past a check that hangs or breaks the device, and writes each outcome down as it comes.

Both end the worker, and pytest-xdist starts another.
"""

import faulthandler
import json
import os

import pytest

from pyllama.backends.devices import named_device
from pyllama.errors import LlamaError


def pytest_addoption(parser):
    parser.addoption("--outcomes", help="a file that gets a line of JSON for each")
    parser.addoption("--check-seconds", type=float, help="after which a check has hung")


def pytest_configure(config):
    config.pluginmanager.register(_Worker(config) if hasattr(config, "workerinput") else _Recorder(config))


class _Worker:
    def __init__(self, config):
        self._config, self._has_failed = config, False
        self._stderr = os.dup(2)  # as it is before a test's output is captured

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._watch()
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _watch(self):
        faulthandler.dump_traceback_later(self._config.getoption("--check-seconds"), exit=True, file=self._stderr)

    def pytest_runtest_logreport(self, report):
        self._has_failed |= report.failed

    def pytest_runtest_teardown(self):
        """After a fault in a kernel, every later call in that process fails too."""
        if self._has_failed:
            self._has_failed = False
            self._watch()  # pytest cancels it at a failure
            try:
                named_device(self._config.getoption("--devices")).memory()
            except LlamaError:
                os._exit(1)


class _Recorder:
    def __init__(self, config):
        self._path = config.getoption("--outcomes")

    def _write(self, **record):
        with open(self._path, "a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)

    def pytest_xdist_node_collection_finished(self, ids):
        self._write(collected=ids)

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            crash, text = getattr(report.longrepr, "reprcrash", None), str(report.longrepr)
            reason = crash.message if crash else "crashed or hung" if "crashed while" in text else text.splitlines()[-1]
            self._write(name=report.nodeid, outcome="failed", reason=" ".join(reason.split()), text=text)
        elif report.when == "call" or report.skipped:
            self._write(name=report.nodeid, outcome=report.outcome, seconds=report.duration)
