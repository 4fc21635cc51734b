"""Stream a reply, then get one as JSON and one as a tool call: python examples/chat.py MODEL.gguf"""

import sys

from pyllama import Llama

llm = Llama(sys.argv[1], n_ctx=2048)
messages = [{"role": "user", "content": "What is the capital of France?"}]

for chunk in llm.create_chat_completion(messages, temperature=0, max_tokens=64, stream=True):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
print()

city = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
reply = llm.create_chat_completion(messages, temperature=0, response_format={"type": "json_object", "schema": city})
print(reply["choices"][0]["message"]["content"])

tool = {"type": "function", "function": {"name": "get_weather", "parameters": city}}
messages = [{"role": "user", "content": "What is the weather in Paris?"}]
reply = llm.create_chat_completion(messages, temperature=0, tools=[tool], tool_choice="required", max_tokens=64)
call = reply["choices"][0]["message"]["tool_calls"][0]["function"]
print(call["name"], call["arguments"])
