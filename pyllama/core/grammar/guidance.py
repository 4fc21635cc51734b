"""Checks and compiles Lark with llguidance, and words its complaints."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import TYPE_CHECKING, TypeVar

from pyllama.core.grammar.alphabet import Alphabet
from pyllama.errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

MAX_SOURCE = 1 << 20  # characters of a grammar or a schema
MAX_PATTERN = 1 << 15  # of a regular expression, or all of a schema's; a class such as \pL takes kilobytes
MAX_OPTIONAL = 2048  # groups and repeats of a regular expression; a run of optional ones takes quadratic memory
MAX_PARTS = 30_000  # rules, groups and repeats of GBNF
MAX_LARK = 1 << 22  # characters; a tool takes about 2,000
MAX_LARK_PARTS = 100_000  # rules, groups and keywords, each of which may take llguidance one level deeper
MAX_CACHED = 8  # grammars of each kind that are kept checked, and for each vocabulary compiled
MAX_LEXER_STATES = 250_000  # of about 500 bytes
_STACK_FOR_A_PART = 4096  # bytes, of which it uses under 3,000
_STACK_BESIDES = 16 << 20
_STACK_SIZE_LOCK = threading.Lock()  # the size for new threads is a setting of the whole process
_LENT = threading.local()  # in `seconds`, the processor time of the threads that have worked for this one

# Left to itself, llguidance allows only the usual tokenization of text that the grammar forces.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_BIT = re.compile(r"(?:set_bit|bit_clear)\(\d+\)")  # like `::`, it belongs to a rule's parameter, and nests nothing
_PLACE = re.compile(r"(?:at )?(\d+)\((\d+)\): ")


def processor_time() -> float:
    """Of this thread, with what llguidance has spent for it."""
    return time.thread_time() + float(getattr(_LENT, "seconds", 0))


def require_short(text: str, what: str, most: int = MAX_SOURCE) -> None:
    if len(text) > most:
        raise GrammarError(f"{what} is too large: it has {len(text)} characters, of {most} allowed")


def require_few_optional(pattern: str) -> None:
    if (count := sum(map(pattern.count, "?*{("))) > MAX_OPTIONAL:
        raise GrammarError(f"the pattern {pattern!r:.80} has {count} groups and repeats, of {MAX_OPTIONAL} allowed")


def _limits(length: int = 0) -> "LLParserLimits":
    """A lexeme for each character makes far more Earley items than llguidance's defaults expect.

    A `maxLength` takes a lexer state for each character, so there is more room after a text of `length` bytes.
    """
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=100_000,
        step_max_items=10_000_000,
        initial_lexer_fuel=10_000_000 + 100 * length,
        max_lexer_states=MAX_LEXER_STATES + 2 * length,
        step_lexer_fuel=5_000_000,
        max_grammar_size=2_000_000,
        verbose_errors=False,
    )


def _on_deep_stack(lark: str, work: Callable[[str], T]) -> T:
    """llguidance recurses along references with no limit, and a stack that overflows would kill the process."""
    from llguidance import LLMatcher

    parts = lark.count(":") + lark.count("(") - 2 * lark.count("::") - len(_BIT.findall(lark))
    if parts > MAX_LARK_PARTS:
        raise GrammarError(
            f"the grammar is too large: it has {parts} rules, groups or keywords, of {MAX_LARK_PARTS} allowed"
        )
    outcome: Future[tuple[T, float]] = Future()

    def run() -> None:
        try:
            outcome.set_result((work(LLMatcher.grammar_from_lark(lark)), time.thread_time()))
        except BaseException as error:  # noqa: BLE001 - raised again in the caller's thread
            outcome.set_exception(error)

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BESIDES + parts // 16 * 16 * _STACK_FOR_A_PART)  # whole pages
        try:
            threading.Thread(target=run, daemon=True).start()
        finally:
            threading.stack_size(usual)
    result, seconds = outcome.result()
    _LENT.seconds = getattr(_LENT, "seconds", 0) + seconds
    return result


def split_complaint(message: str) -> tuple[str, str]:
    """The place, which may be empty, and the cause on one line."""
    place = _PLACE.match(message)
    cause = re.split(r"\n *\d+ \| |\n<non-verbose/>", message[place.end() if place else 0 :])[0]
    if found := re.search(r"regex parse error:\n {4}(.*)\n {4}( *)\^+\nerror: (.*)", cause):
        cause = f"{found[3]}, at character {len(found[2]) + 1} of /{found[1]:.200}/"
    return f" at line {place[1]}, column {place[2]}" if place else "", " ".join(cause.split())[:400]


def complaint(lark: str) -> tuple[str, str] | None:
    """What is wrong with a grammar whatever the vocabulary, if anything is."""
    from llguidance import LLMatcher

    failed, messages = _on_deep_stack(lark, partial(LLMatcher.validate_grammar_with_warnings, limits=_limits()))
    return split_complaint(messages[0]) if failed else None


def compiled(lark: str, alphabet: Alphabet, length: int = 0) -> "LLMatcher":
    """The first state. `length` is that of a text which it is known to have to read."""
    matcher = _matcher(lark, alphabet.tokenizer, length)
    if matcher.is_error():
        raise GrammarError(f"the grammar cannot be used with this model: {split_complaint(matcher.get_error())[1]}")
    return matcher


def _matcher(lark: str, tokenizer: "LLTokenizer", length: int = 0) -> "LLMatcher":
    from llguidance import LLMatcher

    return _on_deep_stack(lark + _OPTIONS, partial(LLMatcher, tokenizer, log_level=0, limits=_limits(length)))


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class Terminal:
    """The expression of a Lark terminal, compiled so that texts can be tested against it."""

    def __init__(self, expression: str) -> None:
        self._start = _matcher(f'start: TEXT\nTEXT: "." ({expression})', _byte_tokenizer())  # so it is never ""
        if self._start.is_error():
            raise GrammarError(f"a pattern cannot be used: {split_complaint(self._start.get_error())[1]}")

    def is_empty(self) -> bool:
        return not self._start.deep_copy().validate_tokens(list(b"."))

    def matches(self, text: str) -> bool:
        matcher, data = self._start.deep_copy(), list(b"." + text.encode(errors="surrogatepass"))
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()
