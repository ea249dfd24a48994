"""Ablate components of the installed `still` compactor without retraining, and print the answer NLL on an eval file."""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from kvcompact import LLM
from kvcompact.compactors.still import StillCompactor
from kvcompact.core.sampling import SamplingParams
from kvcompact.evals.encoding import encode_questions
from kvcompact.inputs import EvalExample, read_examples
from kvcompact.settings import DEFAULT_MODEL


def print_answer_nll(variant_name: str, llm: LLM, examples: list[EvalExample]) -> None:
    losses = []
    for context_text in dict.fromkeys(example.context for example in examples):
        context_examples = [example for example in examples if example.context == context_text]
        with llm.read(context_text) as context:
            requests = [
                context.add_continuation(
                    question.question_token_ids + question.answer_token_ids,
                    SamplingParams(0),
                    len(question.answer_token_ids),
                )
                for question in encode_questions(llm.template, context_examples)
            ]
            losses += [-sum(completion.logprobs) for completion in llm.run_requests(requests)]
    print(f"{variant_name:12} answer NLL {fmean(losses):.2f} over {len(losses)} rows", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--ratio", type=float, default=32)
    options = parser.parse_args()
    examples = read_examples(options.file)
    create_llm = partial(LLM, kv="still", ratio=options.ratio, window=0, kv_memory="1GiB")
    llm = create_llm(options.model)
    print_answer_nll("unmodified", llm, examples)
    for squeeze in (1, 16):
        print_answer_nll(f"squeeze {squeeze}", create_llm((llm.model, llm.template), squeeze=squeeze), examples)
    with patch.object(StillCompactor, "count_latents", return_value=0):
        print_answer_nll("no latents", llm, examples)
    compactor = llm.engine.compactor
    assert isinstance(compactor, StillCompactor)
    compactor.trunk_readout.zero_()
    print_answer_nll("no trunk", llm, examples)


if __name__ == "__main__":
    main()
