"""Conversation builders, and a token counter and an embedder that need no download."""

import json
import random
import re
import zlib

import numpy as np

from kvcompact import Memory
from kvcompact.messages import read_messages

_WORDS = "river stone cloud meadow lantern harbour willow ember orchard valley breeze thicket pebble drizzle".split()  # noqa: SIM905


class FakeTokenCounter:
    """Counts every word, Hangul syllable and punctuation mark as one token."""

    def count_text(self, text):
        return len(re.findall(r"[\uac00-\ud7af]|[^\W\uac00-\ud7af]{1,12}|[^\w\s]", text))

    def count_prompt(self, messages, tools=()):
        texts = [
            " ".join((message.text, *(value for call in message.tool_calls for value in call)))
            for message in read_messages(messages)
        ]
        return sum(4 + self.count_text(text) for text in texts) + self.count_text(json.dumps(list(tools))) + 1


class FakeEmbedder:
    """Returns hashed bag-of-words vectors, in which "automobile" and "car" share a dimension."""

    name = "hashed"

    def __init__(self):
        self.num_embedded = 0

    def __call__(self, texts):
        self.num_embedded += len(texts)
        vectors = np.full((len(texts), 256), 1e-4, np.float32)
        for row, text in enumerate(texts):
            for word in re.findall(r"\w+", text.lower().replace("automobile", "car")):
                vectors[row, zlib.crc32(word.encode()) % 256] += 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_memory(budget=600, policy="append", **options):
    return Memory(budget, policy, **{"model": FakeTokenCounter(), "embedder": FakeEmbedder(), "log": False} | options)


def make_user_message(text, **fields):
    return {"role": "user", "content": text, **fields}


def make_assistant_message(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def make_tool_call_message(*call_ids, **fields):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for call_id in call_ids
    ]
    return make_assistant_message(None, tool_calls=calls, **fields)


def make_tool_result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def make_step(name, arguments, result, call_id="call"):
    """Return a call of the tool `name`, and its result. `arguments` and `result` are text or JSON values."""
    arguments, result = (value if isinstance(value, str) else json.dumps(value) for value in (arguments, result))
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [make_assistant_message(None, tool_calls=[call]), make_tool_result(call_id, result)]


def make_turns(*user_texts, reply="Yes."):
    """Return one user message and one assistant `reply` per element of `user_texts`."""
    return [message for text in user_texts for message in (make_user_message(text), make_assistant_message(reply))]


def generate_text(rng, num_words=20):
    return " ".join(f"The {' '.join(rng.choices(_WORDS, k=8))}." for _ in range(max(1, num_words // 10)))


def generate_turns(num_turns, seed=0):
    """Return alternating user and assistant messages, about 50 tokens per turn."""
    rng = random.Random(seed)
    factories = (make_user_message, make_assistant_message)
    return [make_message(generate_text(rng)) for _ in range(num_turns) for make_message in factories]


def get_prompt_text(prompt):
    """Return the joined contents of `prompt`, which is a `Prepared` or a list of messages."""
    return "\n".join(message.get("content") or "" for message in getattr(prompt, "messages", prompt))
