"""Count the rules that remarks supersede, the lifts that are missed, and the pasted documents that are pinned.

Each case is one conversation, checked in the prompt after at least three compactions. The last message gives recall
nothing to search for. The cases in data/ were written and labelled by a language model.
"""

import argparse
import random
import tomllib
from collections import Counter
from pathlib import Path

from kvcompact import Memory
from kvcompact.evals.filler import generate_filler_text
from kvcompact.inputs import read_text
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.settings import DEFAULT_MODEL
from kvcompact.tokenization.chat import ChatTokenizer

DATA_DIRECTORY = Path(__file__).parent / "data"
SYSTEM_PROMPT = "You are a helpful assistant."
MIN_COMPACTIONS = 3


def build_prompt(memory: Memory, texts: list[str]) -> tuple[str, str]:
    """Return the system message and the other text of the prompt, once the user messages `texts` are compacted."""
    rng = random.Random(0)
    messages = [{"role": "system", "content": SYSTEM_PROMPT}]
    for text in texts:
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "I see."}]
    while True:
        for _ in range(10):
            messages += [
                {"role": "user", "content": "Go on."},
                {"role": "assistant", "content": generate_filler_text(rng, 400)},
            ]
        prepared = memory.prepare([*messages, {"role": "user", "content": "Go on."}])
        if sum(chunk.first > 2 * len(texts) for chunk in prepared.chunks) >= MIN_COMPACTIONS:
            system, *other_contents = (message["content"] for message in prepared.messages)
            return system, "\n".join(other_contents)


def classify_rule(rule: str, system: str, other_text: str) -> str:
    """Return the state of `rule` in the anchor's lists and the timeline's user messages."""
    for state, text in (("pinned", system), ("quoted", other_text)):
        for line in text.splitlines():
            if (line.startswith("- ") or "] user: " in line) and " ".join(rule.split()) in line:
                return "superseded" if line.startswith("- [superseded") else state
    return "absent"


def classify_case(memory: Memory, kind: str, case: str | list[str]) -> str:
    """Return the outcome of one `case` of the table `kind`."""
    texts = [case] if isinstance(case, str) else case
    # The optional second element of a case in `rules` is the message, with `{}` for the rule.
    prompt = build_prompt(memory, [texts[-1].replace("{}", texts[0])] if kind == "rules" else texts)
    if kind == "documents":
        return "not pinned" if prompt[0] == SYSTEM_PROMPT else "PINNED"
    state = classify_rule(texts[0], *prompt)
    if kind == "remarks":
        return f"rule {state}" if state in ("pinned", "quoted") else f"RULE {state.upper()}"
    if kind == "lifts" and state != "superseded":
        return "missed, LIFT ABSENT" if classify_rule(texts[1], *prompt) == "absent" else "missed, lift quoted"
    return state.replace("absent", "ABSENT")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", type=Path, default=DATA_DIRECTORY / "authority-test.toml")
    parser.add_argument("--budget", type=int, default=1000)
    options = parser.parse_args()
    memory = Memory(options.budget, model=PromptRenderer(ChatTokenizer.load(options.model)), embedder=None, log=False)
    for kind, cases in tomllib.loads(read_text(options.cases)).items():
        outcomes = [classify_case(memory, kind, case) for case in cases]
        print(f"{len(cases)} {kind}: {dict(Counter(outcomes))}")
        for case, outcome in zip(cases, outcomes, strict=True):
            if not outcome.islower():
                print(f"  {outcome}: {case!r}")


if __name__ == "__main__":
    main()
