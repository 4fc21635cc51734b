"""Runs the installed commands, and Python scripts, as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run(name, *arguments, stdin=b"", **variables):
    environment = os.environ | {key: str(value) for key, value in variables.items()}
    return subprocess.run(
        command(name, *arguments), input=stdin, capture_output=True, env=environment, timeout=600, cwd=ROOT
    )


def output(name, *arguments, **options):
    done = run(name, *arguments, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def refusal(name, *arguments, **options):
    """The one line with which a tool refuses."""
    done = run(name, *arguments, **options)
    assert done.returncode in (1, 2)
    assert done.stdout == b""
    lines = [line for line in done.stderr.decode().splitlines() if not line.startswith(("Compiling", "Writing"))]
    assert len(lines) == 1, lines
    return lines[0]


def script(source, *arguments, **variables):
    return run("python", "-c", textwrap.dedent(source), *arguments, **variables)
