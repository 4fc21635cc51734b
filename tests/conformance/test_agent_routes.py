"""Continued messages against transformers, and LangChain as a client of the Responses API."""

from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from transformers.utils.chat_template_utils import render_jinja_template

from pyllama.common.chat import ChatFormat, ChatRequest
from tests.conformance.test_chat import DEFAULTS, TOKENS
from tests.support import chats
from tests.support.awkward_chats import published
from tests.support.server import serving

TEMPLATES = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen-QwQ-32B",
    "ibm-granite-granite-4.0",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "StepFun3.5-Flash",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "meetkai-functionary-medium-v3.1",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "unsloth-mistral-Devstral-Small-2507",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4",
    "openai-gpt-oss-120b",
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_continued_message_is_written_as_in_transformers(name):
    messages = [*chats.QUESTION, {"role": "assistant", "content": "It is in"}]
    format = ChatFormat(chats.vocab(), published(name))
    ours = format.prepare(ChatRequest(messages, continue_final_message=True)).text
    (theirs,), _ = render_jinja_template(
        [messages], chat_template=published(name), continue_final_message=True, **TOKENS | DEFAULTS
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
