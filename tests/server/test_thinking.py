"""A request's reasoning effort and switch reach the template, over the server's flags."""

from tests.support.server import serving

HELLO = [{"role": "user", "content": "hello"}]
SHOWING = "{{ enable_thinking }} {{ reasoning_effort }} {{ clear_thinking }}"


def test_a_request_overrides_the_flags(tiny_path):
    flags = ("--chat-template", SHOWING, "--reasoning", "off", "--reasoning-preserve")
    with serving("-m", tiny_path, *flags, LLAMA_ARG_REASONING_EFFORT="low") as server:

        def prompt(**fields):
            return server.post("/apply-template", messages=HELLO, **fields)["prompt"]

        assert prompt() == "False low False"
        assert prompt(reasoning_effort="high") == "False high False"
        assert prompt(chat_template_kwargs={"enable_thinking": True, "preserve_reasoning": False}) == "True low True"


def test_each_route_switches_thinking(tiny_path):
    template = "{{ raise_exception(enable_thinking ~ ' ' ~ reasoning_effort ~ '!') }}"
    anthropic = {"messages": HELLO, "max_tokens": 1, "output_config": {"effort": "high"}}
    with serving("-m", tiny_path, "--chat-template", template) as server:
        for path, fields, words in [
            ("/v1/chat/completions", {"messages": HELLO}, "True !"),
            ("/v1/responses", {"input": "hello", "reasoning": {"effort": "none"}}, "False none!"),
            ("/v1/responses", {"input": "hello", "reasoning": {"effort": "low"}}, "True low!"),
            ("/v1/messages", anthropic, "False high!"),
            ("/v1/messages", anthropic | {"thinking": {"type": "adaptive"}}, "True high!"),
        ]:
            assert words in server.refusal(path, model="any", **fields)["message"]
