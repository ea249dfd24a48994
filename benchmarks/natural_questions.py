"""Write an input file for `kvcompact eval` from Natural Questions that the bundled compactor was not trained on.

The source is nq-open-oracle.jsonl.gz from Lost in the Middle. Each context concatenates gold passages, and some of them
get a question. The rest belong to other questions, so they are easy distractors.
"""

import argparse
import json
import random
from itertools import batched
from pathlib import Path

from kvcompact.inputs import read_examples

NUM_TRAINING_EXAMPLES = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--contexts", type=int, default=25)
    parser.add_argument("--passages", type=int, default=13, help="passages per context; 13 are about 1,700 tokens")
    parser.add_argument("--questions", type=int, default=8, help="questions per context")
    options = parser.parse_args()
    examples = read_examples(options.source)
    rng = random.Random(0)
    training_passages = {example.context for example in examples[:NUM_TRAINING_EXAMPLES]}
    held_out = [example for example in examples[NUM_TRAINING_EXAMPLES:] if example.context not in training_passages]
    sampled_examples = rng.sample(held_out, options.contexts * options.passages)
    with options.target.open("w", encoding="utf-8") as file:
        for context_examples in batched(sampled_examples, options.passages):
            context = "".join(example.context for example in context_examples)
            for example in rng.sample(context_examples, options.questions):
                record = {
                    "context": context,
                    "question": f"Question: {example.question}?",
                    "answer": example.answers,
                    "answer_prefix": "Answer:",
                    "max_new_tokens": 16,
                }
                print(json.dumps(record), file=file)


if __name__ == "__main__":
    main()
