"""The Agents SDK program that check_clients.py runs. OPENAI_BASE_URL selects the server, and argv[1] is the task."""

import asyncio
import sys
from pathlib import Path

from agents import Agent, OpenAIResponsesCompactionSession, Runner, SQLiteSession, function_tool


def read_file(path: str) -> str:
    """Return the text of a file."""
    return Path(path).read_text(encoding="utf-8")


async def main() -> None:
    instructions = "Read the files that the user names, one at a time, and report what they contain. " * 4
    agent = Agent(name="Reader", instructions=instructions, tools=[function_tool(read_file)])
    session = OpenAIResponsesCompactionSession("check", SQLiteSession("check"))
    await Runner.run(agent, sys.argv[1], session=session)
    # The session compacts after a run, so a second run is needed to continue from the compaction item.
    result = Runner.run_streamed(agent, "Continue.", session=session)
    async for _ in result.stream_events():
        pass
    print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())
