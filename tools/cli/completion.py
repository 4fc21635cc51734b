"""llama-cli's completion of raw text."""

from collections.abc import Sequence

from pyllama.common.generation.image_cache import Parts
from pyllama.common.generation.prompt import PromptItem, cut_after, cut_before
from pyllama.common.prompts import prompt_with_images

from ..console import note, write
from ..flags.text import argument_text
from .session import Session


def _typed(session: Session) -> list[int] | None:
    """What the user adds, between --in-prefix and --in-suffix."""
    args, vocab = session.args, session.engine.vocab
    prefix, suffix = (
        argument_text(args.in_prefix, "--in-prefix", args.escape),
        argument_text(args.in_suffix, "--in-suffix", args.escape),
    )
    assert session.keyboard
    text = session.keyboard.read(prefix or "> ")
    if not text:
        return None if text is None else []
    write(suffix)
    parts = ((prefix, True), (f"{text}\n", False), (suffix, True))
    return [token for part, special in parts for token in vocab.tokenize(part, False, special)]


def _fitted(session: Session, tokens: list[PromptItem], added: int) -> list[PromptItem]:
    """Under --context-shift, older tokens make way for those that were just added."""
    n_keep, excess = session.params.n_keep, len(tokens) - session.engine.max_seq_len + 1
    if n_keep is None or excess <= 0:
        return tokens
    n_keep = cut_before(tokens, n_keep)
    older = max(len(tokens) - added - n_keep, 0)
    return tokens[:n_keep] + tokens[cut_after(tokens, n_keep + min(older, max(excess, older // 2))) :]


def _answer(session: Session, text: str) -> None:
    """An encoder reads each text by itself. The reply does not continue it, so it is not echoed."""
    vocab, keyboard = session.engine.vocab, session.keyboard
    tokens = vocab.tokenize(text, add_special=False, parse_special=True)
    ask = session.args.interactive_first or not text
    while True:
        if keyboard and ask:
            if (more := _typed(session)) is None:
                return
            tokens += more
        if tokens or not keyboard:
            closing = [vocab.eos] * (vocab.add_eos and tokens[-1:] != [vocab.eos])
            session.close(session.reply([*vocab.opening, *tokens, *closing]))
            if not keyboard or session.args.single_turn:
                return
        tokens, ask = [], True


def complete(session: Session, text: str, images: Sequence[Parts]) -> None:
    if session.engine.encoder_decoder:
        _answer(session, text)
        return
    vocab, keyboard = session.engine.vocab, session.keyboard
    if images:
        tokens = prompt_with_images(vocab, text, images)
    else:
        tokens = [*vocab.tokenize(text, add_special=True, parse_special=True)]
    echo = text if session.args.display_prompt else ""
    ask = session.args.interactive_first or not text
    session.settle_keep(tokens)
    while True:
        if keyboard and ask:
            write(echo and f"{echo}\n")
            more, echo = _typed(session), ""
            if more is None:
                return
            longer = _fitted(session, [*tokens, *more], len(more))
            if more and len(longer) > session.engine.max_seq_len:
                max_seq_len = session.engine.max_seq_len
                note(f"error: that makes {len(longer)} tokens, but the context holds {max_seq_len}. Write less.")
                continue
            tokens = longer
        job = session.reply(tokens or [vocab.bos] * (vocab.bos >= 0), echo)
        if keyboard:
            write(job.reply.stop or "")  # it cues the user's turn
        session.close(job)
        if not keyboard or session.args.single_turn or job.reply.finish_reason == "context full":
            return
        tokens, echo, ask = job.tokens, "", True
