"""Continued messages against transformers, and LangChain as a client of the Responses API."""

from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from transformers.utils.chat_template_utils import render_jinja_template

from pyllama.common.chat import ChatFormat, ChatRequest
from tests.conformance.test_chat import SYNTAXES, TOKENS, published
from tests.support import chats
from tests.support.server import serving


@pytest.mark.parametrize("name", [name for name in SYNTAXES if not name.endswith("tool_use")])
def test_a_continued_message_is_written_as_in_transformers(name):
    messages = [*chats.QUESTION, {"role": "assistant", "content": "It is in"}]
    format = ChatFormat(chats.vocab(), published(name))
    ours = format.prepare(ChatRequest(messages, continue_final_message=True)).text
    (theirs,), _ = render_jinja_template(
        [messages], chat_template=published(name), continue_final_message=True, **TOKENS
    )
    opening = format.prepare(ChatRequest(chats.QUESTION)).text
    # Where a new turn always starts with reasoning's tags, pyllama keeps them, and transformers leaves them out.
    closed = opening if opening.rstrip().endswith("</think>") else f"{opening}</think>"
    assert ours == (theirs if theirs.startswith(opening) else f"{closed}It is in")


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Rome"]


@pytest.mark.parametrize("stored", [False, True])
def test_langchain_talks_calls_and_parses(smol_path, stored):
    with serving("-m", smol_path, "-c", 1024) as server:
        model = ChatOpenAI(
            base_url=f"{server.url}/v1",
            model="smol",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
            use_responses_api=True,
            use_previous_response_id=stored,
            temperature=0,
            max_tokens=60,
        )
        whole, (first, *rest) = (
            model.invoke("What is the capital of France?"),
            model.stream("What is the capital of France?"),
        )
        assert "Paris" in whole.text
        assert sum(rest, first).text == whole.text
        assert sum(rest, first).usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"]
        question = HumanMessage("What is the weather in Oslo?")
        first, *rest = model.bind_tools([Weather], tool_choice="Weather").stream([question])
        (call,) = (calling := sum(rest, first)).tool_calls
        assert call["args"] == {"city": "Oslo"}
        assert (
            "rain" in model.invoke([question, calling, ToolMessage("Heavy rain", tool_call_id=call["id"])]).text.lower()
        )
        assert model.with_structured_output(Weather).invoke([question]) == Weather(city="Oslo")
