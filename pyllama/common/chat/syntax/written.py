"""The descriptions that no probe can give, because a template does not write all that its model does."""

from pyllama.common.chat.capabilities import HARMONY_HEADER
from pyllama.common.chat.syntax.description import CallKeys, Layout, Members, Syntax
from pyllama.common.chat.syntax.markup import WORD
from pyllama.common.generation.reasoning_budget import ANALYSIS

HERMES = Syntax("<tool_call>\n", end="\n</tool_call>", separator="\n", keys=CallKeys())

# A Harmony header names a channel, perhaps a recipient before or after that, and perhaps a content type.
_BODIES = tuple(f"{kind}<|message|>" for kind in ("", f" {WORD}", f" <|constrain|>{WORD}"))
_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
HARMONY_LAYOUT = Layout(
    ANALYSIS,
    answer_starts=tuple(f"<|channel|>final{body}" for body in _BODIES),
    preamble_starts=("<|channel|>commentary<|message|>",),
    answer_end="<|end|>",
    header=HARMONY_HEADER,
    endings=("<|call|>", "<|return|>"),
    strays=("<|channel|>commentary to=assistant",),
)
HARMONY = Syntax(
    " to=functions.",
    "<|channel|>commentary json<|message|>",
    separator="<|end|>" + HARMONY_HEADER,
    variants=(
        (" to=functions.", tuple(channel + body for channel in _CHANNELS for body in _BODIES)),
        *((f"{channel} to=functions.", _BODIES) for channel in _CHANNELS),
    ),
)

PYTHON_ARGUMENTS = Members("", "=", ("=",), "", ", ", ('"', '"'), escapes="backslash", prints_repr=True)
_LFM2 = Syntax(
    middle="(",
    end=")",
    opening="<|tool_call_start|>[",
    separator=", ",
    closing="]<|tool_call_end|>",
    members=PYTHON_ARGUMENTS,
)
_GRANITE = Syntax(opening="<|tool_call|>[", separator=", ", closing="]", keys=CallKeys())
# For templates that list tools but write no calls: a sign in the prompt, and the syntax.
UNWRITTEN_CALLS = {"<tool_call>": HERMES, "<|tool_call|>": _GRANITE, "List of tools: ": _LFM2}

# Llama 3 may put a marker before a call, which its templates do only for the tools that they have built in.
BARE_MARKERS = {"<|end_header_id|>": "<|python_tag|>"}

# These models call functions that were not offered. Forcing such a call onto another function would do more harm.
ANY_NAME_MARKERS = ("<|tool_call_start|>", "<|content_invoke_tool_json|>")

# By the end of reasoning. Gemma 4 opens and closes empty thoughts around its answers.
STRAYS = {"<channel|>": ("<|channel>thought<channel|>", "<channel|>", "<|channel>")}
