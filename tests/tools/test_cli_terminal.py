"""llama-cli on a pseudo-terminal."""

import os
import sys

import pexpect
import pytest

from tests.support import commands

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="no pseudo-terminals")

TIMINGS = r"Generation: [\d.]+ t/s \]"


def start(*arguments):
    program, *rest = commands.command("llama-cli", "--temp", "0", *arguments)
    variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    return pexpect.spawn(program, rest, env=variables, encoding="utf-8", timeout=180)


def say(terminal, keys):
    terminal.expect_exact("\x1b[?2004h")  # line editing has begun
    terminal.send(keys)


def reply(terminal):
    terminal.expect(TIMINGS)
    return terminal.before.rpartition("\x1b[?2004l")[2]


def leave(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert "Traceback" not in terminal.before
    return terminal.exitstatus


def test_a_chat_edits_lines_and_remembers_until_it_is_cleared(smol_path):
    terminal = start("-m", smol_path, "-n", "24", "-p", "My favourite fruit is the mango.")
    reply(terminal)
    say(terminal, "is my favourite fruit?\x01What \r")  # Ctrl-A goes back to the start of the line
    assert "mango" in reply(terminal)
    say(terminal, "/clear\r")
    say(terminal, "What is my favourite fruit?\r")
    assert "mango" not in reply(terminal)
    say(terminal, "\x04")
    assert leave(terminal) == 0


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(smol_path):
    terminal = start("-m", smol_path, "--ignore-eos", "-r", "Paris")
    say(terminal, "Tell a story about a dragon.\r")
    terminal.expect_exact("\x1b[?2004l")
    terminal.expect("dragon")
    terminal.sendintr()
    assert "context is full" not in reply(terminal)
    say(terminal, "/clear\r")
    say(terminal, "What is the capital of France?\r")
    assert "capital of France is" in reply(terminal)
    say(terminal, "/exit\r")
    assert leave(terminal) == 0


def test_a_message_that_is_too_long_loses_only_itself(tiny_path):
    terminal = start("-m", tiny_path, "-c", "64", "-n", "3", "-p", "x" * 99)
    terminal.expect("but the context holds 64")
    say(terminal, "short\r")
    reply(terminal)
    say(terminal, "\x03")
    assert leave(terminal) == 0


def test_a_single_turn_asks_nothing(smol_path):
    terminal = start("-m", smol_path, "-st", "-n", "9", "-p", "What is the capital of France?")
    assert "Paris" in reply(terminal)
    assert leave(terminal) == 0


def test_interactive_completion_hands_back_at_the_reverse_prompt(smol_path):
    options = ("-m", smol_path, "-no-cnv", "-r", ", 5", "-n", "12")
    terminal = start(*options, "-i", "-p", "1, 2, 3,")
    assert "1, 2, 3, 4, 5\r\n[ Prompt" in reply(terminal)
    say(terminal, " and so on.\r")
    at_once = commands.output(
        "llama-cli", *options, "--temp", "0", "--no-display-prompt", "-p", "1, 2, 3, 4, 5 and so on.\n"
    )
    assert len(at_once) > 12
    assert reply(terminal).replace("\r", "").startswith(at_once)
    say(terminal, "\x04")
    assert leave(terminal) == 0


def test_a_shifting_completion_outlasts_its_context_and_a_line_that_cannot_fit(tiny_path):
    flags = ("-no-cnv", "-i", "-c", "32", "-n", "10", "--ignore-eos", "--context-shift", "--keep", "-1")
    terminal = start("-m", tiny_path, "-p", "xyz", *flags)
    for _ in range(4):
        reply(terminal)
        say(terminal, "pqrs\r")
    reply(terminal)
    say(terminal, "x" * 40 + "\r")
    terminal.expect("Write less")
    say(terminal, "\x04")
    assert leave(terminal) == 0
