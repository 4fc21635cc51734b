"""Runs the installed commands, and Python scripts, as a user would."""

import contextlib
import importlib
import io
import logging
import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path
from unittest import mock

from tools import console, entry

ROOT = Path(__file__).parents[2]


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run(name, *arguments, stdin=b"", **variables):
    environment = os.environ | {key: str(value) for key, value in variables.items()}
    return subprocess.run(
        command(name, *arguments), input=stdin, capture_output=True, env=environment, timeout=600, cwd=ROOT
    )


def run_here(name, *arguments, stdin=b""):
    """As `run`, but without a process, whose start takes longer than a tiny model's work."""
    module, *function = getattr(entry, name.removeprefix("llama-").replace("-", "_")).args
    main = getattr(importlib.import_module(f"tools.{module}"), *function or ["main"])
    streams = {
        stream: io.TextIOWrapper(io.BytesIO(data), "utf-8", "backslashreplace", write_through=True)
        for stream, data in (("stdin", stdin), ("stdout", b""), ("stderr", b""))
    }
    with contextlib.chdir(ROOT), mock.patch.multiple(sys, **streams):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as leaving:
            status = leaving.code
        finally:
            logging.disable(logging.NOTSET)
            for logger in ("pyllama", "pyllama.progress"):
                logging.getLogger(logger).setLevel(logging.NOTSET)
            console._reporter.filters.clear()
    return subprocess.CompletedProcess(name, status, *(streams[one].buffer.getvalue() for one in ("stdout", "stderr")))


def output(name, *arguments, runner=run, **options):
    done = runner(name, *arguments, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def refusal(name, *arguments, runner=run, **options):
    """The one line with which a tool refuses."""
    done = runner(name, *arguments, **options)
    assert done.returncode in (1, 2)
    assert done.stdout == b""
    lines = [line for line in done.stderr.decode().splitlines() if not line.startswith(("Compiling", "Writing"))]
    assert len(lines) == 1, lines
    return lines[0]


output_here, refusal_here = partial(output, runner=run_here), partial(refusal, runner=run_here)


def script(source, *arguments, **variables):
    return run("python", "-c", textwrap.dedent(source), *arguments, **variables)
