"""Measure a long conversation's next TTFT after SIGKILL and a restart, with and without a disk cache hit."""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

from server_process import ServerProcess

from kvcompact.evals.filler import generate_filler_text
from kvcompact.settings import DEFAULT_MODEL, format_bytes, parse_token_count
from kvcompact.tokenization.chat import ChatTokenizer

ARM_FLAGS = (("--kv", "none"), ("--ratio", "16"), ("--ratio", "16", "--window", "256"))


def stream_reply(server: ServerProcess, messages: list[dict[str, str]], cache_salt: str = "") -> tuple[float, str]:
    """Return the TTFT in seconds and the reply."""
    body = {"messages": messages, "max_tokens": 24, "temperature": 0, "stream": True, "cache_salt": cache_salt}
    event_times = []
    reply = ""
    start_time = time.monotonic()
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                event_times.append(time.monotonic())
                reply += json.loads(line.removeprefix("data: "))["choices"][0]["delta"].get("content", "")
    return event_times[0] - start_time, reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=parse_token_count, default="7k")
    options = parser.parse_args()
    tokenizer = ChatTokenizer.load(options.model)
    token_ids = tokenizer.encode_text(generate_filler_text(random.Random(0), 6 * options.tokens))
    text = tokenizer.decode(token_ids[: options.tokens])
    for flags in ARM_FLAGS:
        messages = [{"role": "user", "content": f"{text}\n\nWhat is this about?"}]
        with tempfile.TemporaryDirectory() as directory:
            start_server = partial(ServerProcess, Path(directory, "home"), options.model, "--dtype", "float32", *flags)
            with start_server() as server:  # Leaving the block sends SIGKILL, immediately after the reply.
                messages.append({"role": "assistant", "content": stream_reply(server, messages)[1]})
            messages.append({"role": "user", "content": "Who is mentioned first?"})
            with start_server() as server:
                disk_bytes = server.get_metrics()["disk_cache_bytes"]
                warm_ttft, warm_reply = stream_reply(server, messages)
                cold_ttft, cold_reply = stream_reply(server, messages, cache_salt="cold")
        print(
            f"{' '.join(flags)}: TTFT {warm_ttft:.2f} s warm, {cold_ttft:.2f} s cold ({cold_ttft / warm_ttft:.1f}x), "
            f"{'identical' if warm_reply == cold_reply else 'DIFFERENT'} text, {format_bytes(disk_bytes)} on disk",
            flush=True,
        )


if __name__ == "__main__":
    main()
