"""llama-cli: chat with a model, or let it complete a text."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from pyllama.api.context import llama_init_from_model
from pyllama.api.model import llama_model_chat_template
from pyllama.common.generation import Engine, Limits, Reply, Request
from pyllama.common.sampling import SamplingOptions
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, ContextFullError, TemplateError
from pyllama.files import decode_text

from . import cli_flags as flags
from .console import note, run_tool, stream, write
from .line_input import LineInput
from .model_flags import context_params, core_model, load_model, model_path
from .text_flags import argument_text, given_text, without_final_line_end

log = logging.getLogger("pyllama.cli")

_CHAT_HELP = "Ctrl-C stops a reply. /clear forgets the chat, /regen answers again, and /exit or Ctrl-D leaves."


@dataclass(frozen=True)
class Session:
    args: argparse.Namespace
    vocab: Vocab
    engine: Engine
    sampling: SamplingOptions
    limits: Limits
    keyboard: LineInput | None  # None if there will be one reply only

    def reply(self, prompt: list[int], echo: str = "") -> Reply:
        """Stream one reply. Where the user can go on, Ctrl-C ends only the reply."""
        sampler = self.sampling.chain(self.vocab)
        for token in prompt:
            sampler.accept(token)
        job = self.engine.job(Request(prompt, sampler, self.limits, range(len(self.vocab) * self.args.special)))
        try:
            write(echo)
            stream(chunk.text for chunk in self.engine.stream(job))
        except KeyboardInterrupt:
            if not self.keyboard:
                raise
        return job.reply

    def close(self, reply: Reply) -> None:
        write("\n")
        if reply.ending == "context full":
            note("The context is full, so the reply ends here. A larger -c gives more room.")
        shown = sys.stderr.isatty() or self.args.verbose if self.args.show_timings is None else self.args.show_timings
        if shown and reply.tokens:
            prompt, generation = (
                1 / reply.prompt_seconds,
                (len(reply.tokens) - 1) / (reply.decoding_seconds or 1),
            )
            note(f"[ Prompt: {prompt:.1f} t/s | Generation: {generation:.1f} t/s ]")


def _chat(session: Session, template: str | None, system: str | None, text: str | None) -> None:
    from pyllama.common.chat import CHATML, ChatFormat  # Jinja is slow to import

    if template is None:
        log.warning("this model has no chat template, so ChatML is used")
    chat = ChatFormat(session.vocab, template or CHATML, special_in_messages=session.args.special_in_messages)
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    if session.keyboard:
        note(_CHAT_HELP + (f"\n\n> {text}" if text and session.args.display_prompt else ""))
    while True:
        if text is None and session.keyboard:
            note("")
            text = session.keyboard.read("> ")
            command = "/exit" if text is None else text.strip()
            if command == "/exit":
                return
            if command == "/regen" and len(messages) > len(opening):
                text, messages = messages[-2]["content"], messages[:-2]
            elif command in ("", "/clear", "/regen"):
                text, messages = None, list(opening) if command else messages
                continue
        asked = [*messages, {"role": "user", "content": text or ""}]
        text = None
        try:
            reply = session.reply(chat.tokens(asked))
        except ContextFullError as error:
            if not session.keyboard:
                raise
            note(f"error: {error}. Write less, or /clear the chat.")
            continue
        session.close(reply)
        messages = [*asked, {"role": "assistant", "content": reply.text}]
        if not session.keyboard or session.args.single_turn:
            return


def _complete(session: Session, text: str) -> None:
    vocab, keyboard = session.vocab, session.keyboard
    tokens = vocab.tokenize(text, add_special=True, parse_special=True)
    echo = text if session.args.display_prompt else ""
    ask = session.args.interactive_first or not text
    while True:
        if keyboard and ask:
            write(echo and f"{echo}\n")
            more, echo = keyboard.read("> "), ""
            if more is None:
                return
            tokens += vocab.tokenize(more and f"{more}\n", add_special=False, parse_special=False)
        reply = session.reply(tokens or [vocab.bos] * (vocab.bos >= 0), echo)
        if keyboard:
            write(reply.stop or "")  # it cues the user's turn
        session.close(reply)
        if not keyboard or session.args.single_turn or reply.ending == "context full":
            return
        tokens, echo, ask = tokens + reply.tokens, "", True


def _input_is_waiting() -> bool:
    """Without taking any of it: in a shell's `while read` loop it belongs to the loop."""
    if sys.platform == "win32":
        return False
    import fcntl
    import termios

    try:
        return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _run(args: argparse.Namespace) -> None:
    text = given_text(args.prompt, args.file, ("-p", "-f"), args.escape)
    system = given_text(args.system_prompt, args.system_prompt_file, ("-sys", "-sysf"), args.escape)
    limits = Limits(args.predict, [argument_text(stop, "-r", args.escape) for stop in args.reverse_prompt])
    params = context_params(args, args.ctx_size or 0)
    model = load_model(args, model_path(args))
    template = llama_model_chat_template(model, None)
    chatting = template is not None if args.conversation is None else args.conversation
    if system is not None and not chatting:
        raise ArgumentError("a system prompt needs chat (-cnv), but this run completes raw text")

    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    if text is not None and not at_terminal and _input_is_waiting():
        log.warning("standard input is not read, because -p or -f gives the prompt")
    if text is None and not at_terminal and sys.stdin is not None:
        text = without_final_line_end(decode_text(sys.stdin.buffer.read(), "standard input")) or None
    if text is None and not at_terminal and chatting:
        raise ArgumentError("there is nothing to answer: give -p or -f, or text on standard input")
    goes_on = (chatting or args.interactive or args.interactive_first) and not (args.single_turn and text is not None)
    keyboard = LineInput(sys.stderr.isatty() and not args.simple_io) if at_terminal and goes_on else None

    engine = Engine(llama_init_from_model(model, params))
    session = Session(
        args, engine.vocab, engine, flags.sampling_options(args, core_model(model).metadata), limits, keyboard
    )
    if not chatting:
        _complete(session, text or "")
        return
    try:
        _chat(session, template, system, text)
    except TemplateError as error:
        raise TemplateError(f"{error}. With -no-cnv the model can still complete text") from error


def main(argv: Sequence[str] | None = None) -> int:
    args = flags.make_parser().parse(argv)
    return run_tool("llama-cli", args.verbose, lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
