"""Tool loops of the OpenAI Agents SDK and pydantic-ai: a real model calls a tool, and answers from its result."""

import asyncio
from typing import Literal

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.server import serving

QUESTION = "What is the weather in Oslo?"

agents.set_tracing_disabled(True)


@pytest.fixture(scope="module")
def server(smol_path):
    with serving("-m", smol_path, "-c", 2048, "--temp", 0, "-n", 100) as server:
        yield server
        assert "is unknown" not in server.log


def openai_client(server):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http)


def recording(cities):
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """The weather in a city."""
        cities.append(city)
        return "Heavy rain"

    return weather


def run_agent(server, kind, tools, is_streamed):
    """A model this small calls a tool only if it must, so it must, and then it may not."""
    settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False)

    class OnlyOnce(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            agent.model_settings = agents.ModelSettings(tool_choice="none")

    async def run():
        async with openai_client(server) as client:
            model = kind("smol", client)
            agent = agents.Agent(
                "Forecaster", model=model, tools=tools, model_settings=settings, reset_tool_choice=False
            )
            if not is_streamed:
                return await agents.Runner.run(agent, QUESTION, hooks=OnlyOnce(), max_turns=2)
            result = agents.Runner.run_streamed(agent, QUESTION, hooks=OnlyOnce(), max_turns=2)
            events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == result.final_output
            return result

    return asyncio.run(run())


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_runs_a_function(server, kind, is_streamed):
    cities = []
    result = run_agent(server, kind, [agents.function_tool(recording(cities))], is_streamed)
    assert cities == ["Oslo"]
    assert "rain" in result.final_output.lower()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk_runs_a_custom_tool_beside_a_hosted_one(server, is_streamed):
    inputs = []
    form = {"type": "grammar", "syntax": "lark", "definition": 'start: "weather " CITY\nCITY: "Oslo"'}
    tool = agents.CustomTool("ask", "The weather in a city.", lambda _, text: inputs.append(text) or "Heavy rain", form)
    result = run_agent(server, agents.OpenAIResponsesModel, [agents.WebSearchTool(), tool], is_streamed)
    assert inputs == ["weather Oslo"]
    assert "rain" in result.final_output.lower()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk_runs_its_shell_tool(server, is_streamed):
    """Nothing is executed: any command has the same output."""
    requests = []
    tool = agents.ShellTool(lambda request: requests.append(request) or "Heavy rain")
    result = run_agent(server, agents.OpenAIResponsesModel, [tool], is_streamed)
    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]
    assert requests[0].data.action.commands == result.raw_responses[0].output[0].action.commands


def anthropic_model(server):
    http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    client = anthropic.AsyncAnthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http)
    return AnthropicModel("smol", provider=AnthropicProvider(anthropic_client=client))


MODELS = {
    "chat": lambda server: OpenAIChatModel("smol", provider=OpenAIProvider(openai_client=openai_client(server))),
    "responses": lambda server: OpenAIResponsesModel(
        "smol", provider=OpenAIProvider(openai_client=openai_client(server))
    ),
    "messages": anthropic_model,
}


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", MODELS)
def test_pydantic_ai_runs_a_function(server, api, is_streamed):
    cities = []

    def settings(context):
        return {"tool_choice": "none" if cities else "required", "parallel_tool_calls": False, "max_tokens": 100}

    async def run():
        agent = pydantic_ai.Agent(MODELS[api](server), tools=[recording(cities)], model_settings=settings)
        if not is_streamed:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return "".join([text async for text in result.stream_text(delta=True)])

    assert "rain" in asyncio.run(run()).lower()
    assert cities == ["Oslo"]
