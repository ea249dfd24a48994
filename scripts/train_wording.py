"""Fit the weights of the classifier that distinguishes standing rules from other sentences.

The sentences in data/ were written and labelled by a language model. The books add prose as negative examples.
"""

import argparse
import json
import random
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from kvcompact.inputs import read_text
from kvcompact.memory.rule_classifier import WEIGHTS_PATH, extract_features
from kvcompact.text.words import split_sentences

DATA_DIRECTORY = Path(__file__).parent / "data"
SENTENCES_PER_BOOK = 1500
PROSE_SAMPLE_WEIGHT = 0.3
L2_PENALTY = 0.25
MIN_FEATURE_COUNT = 2
MIN_ABSOLUTE_WEIGHT = 0.04


class LabelledSentence(NamedTuple):
    text: str
    label: float
    sample_weight: float


def fit_weights(examples: list[LabelledSentence]) -> dict[str, float]:
    """Fit an L2-regularised logistic regression to `examples`, and return its weights by feature."""
    feature_sets = [extract_features(example.text) for example in examples]
    feature_counts = Counter(feature for features in feature_sets for feature in features)
    vocabulary = sorted(feature for feature, count in feature_counts.items() if count >= MIN_FEATURE_COUNT)
    feature_ids = {feature: index for index, feature in enumerate(vocabulary)}
    rows = [sorted(feature_ids[feature] for feature in features if feature in feature_ids) for features in feature_sets]
    indices = torch.tensor([index for row in rows for index in row])
    offsets = torch.tensor([0, *accumulate(map(len, rows))][:-1])
    labels, sample_weights = torch.tensor([(example.label, example.sample_weight) for example in examples]).T
    weights = torch.zeros(len(vocabulary), 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = functional.embedding_bag(indices, weights, offsets, mode="sum")[:, 0]
        loss = functional.binary_cross_entropy_with_logits(logits, labels, sample_weights, reduction="sum")
        loss = loss + L2_PENALTY * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return {
        feature: round(weight, 2)
        for feature, weight in zip(vocabulary, weights[:, 0].tolist(), strict=True)
        if abs(weight) >= MIN_ABSOLUTE_WEIGHT
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, nargs="+")
    examples = [
        LabelledSentence(line, label, 1.0)
        for file_name, label in (("rules.txt", 1.0), ("not-rules.txt", 0.0))
        for line in read_text(DATA_DIRECTORY / file_name).splitlines()
    ]
    for book in parser.parse_args().books:
        sentences = random.Random(0).sample(split_sentences(" ".join(read_text(book).split())), SENTENCES_PER_BOOK)
        examples += [LabelledSentence(sentence, 0.0, PROSE_SAMPLE_WEIGHT) for sentence in sentences]
    weights = fit_weights(examples)
    WEIGHTS_PATH.write_text(json.dumps(weights, separators=(",", ":")) + "\n")
    print(f"Wrote {len(weights):,} weights, from {len(examples):,} sentences")


if __name__ == "__main__":
    main()
