"""Compact every step of tau-bench's agent trajectories to a small budget, and check that each prompt is valid."""

import argparse
import json
from pathlib import Path
from statistics import fmean

from prompt_validation import assert_valid_prompt

from kvcompact import Memory, Prepared
from kvcompact.inputs import read_text
from kvcompact.messages import Json


def check_prompt(prepared: Prepared, history: list[Json], budget: int) -> None:
    """Assert that `prepared` is valid, fits `budget`, and retains the system prompt and the last user message."""
    assert_valid_prompt(prepared.messages)
    last_user_text = next(message["content"] for message in reversed(history) if message["role"] == "user")
    assert any(
        message["role"] == "user" and last_user_text.strip() in message["content"] for message in prepared.messages
    )
    assert prepared.prompt_tokens <= budget
    assert history[0]["content"] in prepared.messages[0]["content"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a JSON list of runs, each with its messages under `traj`")
    parser.add_argument("--budget", type=int, default=2000)
    options = parser.parse_args()
    trajectories = [run["traj"] for run in json.loads(read_text(options.file))]
    memory = Memory(options.budget, log=False)
    compacted_prompts = []
    for messages in trajectories:
        assistant_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for end_index in [*assistant_indices, len(messages)]:
            history = messages[:end_index]
            prepared = memory.prepare(history)
            check_prompt(prepared, history, options.budget)
            if prepared.saved_tokens:
                compacted_prompts.append(prepared)
    mean_raw_tokens = fmean(prepared.raw_tokens for prepared in compacted_prompts)
    mean_prompt_tokens = fmean(prepared.prompt_tokens for prepared in compacted_prompts)
    print(
        f"{len(trajectories)} runs, all valid; {len(compacted_prompts):,} prompts were compacted from "
        f"{mean_raw_tokens:,.0f} to {mean_prompt_tokens:,.0f} tokens on average"
    )


if __name__ == "__main__":
    main()
