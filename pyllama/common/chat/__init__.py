"""Chat: from OpenAI's messages and tools to a prompt and its constraint, and from the reply back to a message."""

from pyllama.common.chat.format import ChatFormat, ChatPrompt, limit_reasoning
from pyllama.common.chat.images import Sight
from pyllama.common.chat.parser import ReplyParser
from pyllama.common.chat.request import ChatRequest
from pyllama.common.chat.templates import CHATML, choose_template

__all__ = [
    "CHATML",
    "ChatFormat",
    "ChatPrompt",
    "ChatRequest",
    "ReplyParser",
    "Sight",
    "choose_template",
    "limit_reasoning",
]
