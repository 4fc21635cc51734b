"""What one API key sent is not reused for another, even where only the timing would show it."""

import asyncio
from contextvars import copy_context
from types import SimpleNamespace

from pyllama_tools.server import call

from pyllama.common.chat import ChatFormat, ChatRequest
from pyllama.core.grammar.cache import compiled_grammar
from pyllama.owner import cache_owner
from tests.support import chats


def as_owner(owner, work):
    context = copy_context()
    context.run(cache_owner.set, owner)
    return context.run(work)


def test_grammars_and_tokens_are_kept_for_each_owner():
    vocab = chats.vocab.__wrapped__()
    chat = ChatFormat(vocab, chats.TEMPLATES["hermes"])

    def prepare():
        prompt = chat.prepare(ChatRequest(chats.QUESTION, chats.TOOLS))
        return prompt.constraint, compiled_grammar(prompt.constraint, vocab), vocab._fragment_caches()

    first, again, other = (as_owner(owner, prepare) for owner in ("one", "one", "two"))
    assert [a is b for a, b in zip(first, again, strict=True)] == [True] * 3
    assert [a is b for a, b in zip(first, other, strict=True)] == [False] * 3


def test_a_requests_threads_know_its_owner(monkeypatch):
    monkeypatch.setattr(call, "log_entry", lambda _: SimpleNamespace(jobs=[]))

    async def serve(client):
        call.Call(SimpleNamespace(client=client), SimpleNamespace(scope={}), None)
        await asyncio.sleep(0)
        return await call.run_in_thread(cache_owner.get)

    async def both():
        return await asyncio.gather(serve("one"), serve("two"))

    assert asyncio.run(both()) == ["one", "two"]
