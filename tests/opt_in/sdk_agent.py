"""An agent on the OpenAI Agents SDK, for test_agents_sdk.py. It reads its questions, and prints its session's items."""

import asyncio
import json
import sys

from agents import (
    Agent,
    OpenAIConversationsSession,
    OpenAIResponsesCompactionSession,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI


@function_tool
def look(path: str) -> str:
    """Look at a place."""
    return f"Nothing is {path}."


async def main(model, memory):
    set_tracing_disabled(True)
    if memory == "conversation_id":  # the server holds the history, and the session only reads it at the end
        name = (await AsyncOpenAI().conversations.create()).id
        session, options = OpenAIConversationsSession(conversation_id=name), {"conversation_id": name}
    else:
        session = OpenAIConversationsSession()
        if memory != "session":
            session = OpenAIResponsesCompactionSession("s", SQLiteSession("s"), model=model, compaction_mode=memory)
        options = {"session": session}

    agent = Agent(name="Helper", instructions="Be brief.", model=model, tools=[look])
    for number, question in enumerate(json.load(sys.stdin)):
        if number % 2:
            result = Runner.run_streamed(agent, question, **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, question, **options)
        assert result.final_output == "Understood."
    items = await session.get_items()
    assert [await session.pop_item()] == items[-1:]
    assert await session.get_items() == items[:-1]
    json.dump(items, sys.stdout)
    await session.clear_session()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
