"""`kvcompact compact`."""

import json
import sys
from argparse import Namespace
from functools import partial

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.terminal import show_stages
from kvcompact.cli.transcript import load_transcript
from kvcompact.memory.middleware import create_summariser
from kvcompact.memory.policies import find_policy
from kvcompact.serving.blocking import run_with_engine_loop


def run_command(options: Namespace) -> None:
    messages, tools = load_transcript(options.file, options.record)
    with show_stages("Importing libraries", sys.stderr, only_if_slow=True) as report_stage:
        import_libraries()
        from kvcompact.cli.factory import create_memory, create_prompt_renderer, create_serving_components

        needs_model = options.chunker == "model" or find_policy(options.memory).needs_model
        components = create_serving_components(options, report_stage=report_stage) if needs_model else None
        report_stage("Loading the tokenizer and the embedder")
        renderer = create_prompt_renderer(options, components)
        summariser = create_summariser(components.client) if components else None
        memory = create_memory(options, options.memory, options.budget, renderer, summariser, log=False)
        report_stage(f"Compacting {len(messages):,} messages")
        prepare_prompt = partial(memory.prepare, messages, tools, now=False)
        prepared = run_with_engine_loop(components.client, prepare_prompt) if components else prepare_prompt()
    print(json.dumps(prepared.messages, indent=1, ensure_ascii=False))
    num_compacted_messages = prepared.chunks[-1].last if prepared.chunks else 0
    print(
        f"{prepared.prompt_tokens:,} tokens in place of {prepared.raw_tokens:,}; {prepared.spent_tokens:,} spent on "
        f"compacting {num_compacted_messages:,} messages",
        file=sys.stderr,
    )
