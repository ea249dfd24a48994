"""Greedy requests to SmolLM2-135M-Instruct in float32, shared by the test and `record.py`."""

from kvcompact import LLM
from tests.compatibility.inputs import generate_text

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "\n\nWhat is the door code?"
CONTEXT_CASES = {
    "none": {"kv": "none"},
    "still": {"kv": "still", "ratio": 16},
    "still-int8": {"kv": "still", "ratio": 16, "int8": True},
    "still-auto": {"kv": "still", "ratio": "auto"},
    "still-uniform": {"kv": "still", "ratio": 8, "uniform": True},
    "match": {"kv": "match", "ratio": 4},
    "window": {"kv": "window", "ratio": 4},
}
CHAT_CASE = "still-chat"
CASE_NAMES = [*CONTEXT_CASES, CHAT_CASE]


def load_llm():
    return LLM(MODEL_NAME, device="cpu", dtype="float32", kv_memory="64MiB")


def build_document(sentence_count):
    return f"{generate_text(8, 'start')} The door code is 482193. {generate_text(sentence_count, 'end')}"


def describe_completion(completion):
    return {
        "text": completion.text,
        "tokens": completion.tokens,
        "logprobs": [round(logprob, 5) for logprob in completion.logprobs],
        "prompt_tokens": completion.prompt_tokens,
    }


def run_case(base_llm, case_name):
    """Return the output of the case `case_name`, computed with the weights of `base_llm`."""
    options = CONTEXT_CASES["still" if case_name == CHAT_CASE else case_name]
    llm = LLM((base_llm.model, base_llm.template), window=32, kv_memory="128MiB", **options)
    if case_name == CHAT_CASE:
        # `chat` compacts only complete 512-token spans, so this prompt is longer than the others.
        question = "\n\nRepeat the sentence about the door code."
        return describe_completion(llm.chat(build_document(52) + question, max_tokens=8))
    with llm.read(build_document(14)) as context:
        completion = context.ask(QUESTION, answer_prefix="The door code is", max_tokens=8)
        return describe_completion(completion) | {"kv_slots": context.kv_slots, "kv_bytes": context.kv_bytes}
