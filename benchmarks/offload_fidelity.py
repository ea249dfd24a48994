"""Compares free-running generation under `--kv offload` and simulated int4 KV with the full cache.

Each arm answers conversations of ten questions on one context, open questions, and a request to copy 500 tokens of a
file. The full cache then scores the arm's own output, which gives the KL divergence at each generated token. The first
token of a reply comes from the prefill, so it is left out.

Exact prefill gives every arm the same KV for the context. It is therefore computed once and kept in `--cache`, from
which every arm and every later run restores it. An arm with sparse prefill or `int8=true` computes its own.
"""

import argparse
import json
import random
import re
import statistics
from dataclasses import asdict, dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

from offload_workload import COPY_TOKENS, OPEN_ANSWER_TOKENS, SECTION_BUILDERS, Question, build_context
from torch import Tensor

from kvcompact.compactors.quantized import round_to_int4
from kvcompact.config.args import EngineArgs
from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.factory import create_engine_config, load_model
from kvcompact.engine.native import NativeEngine
from kvcompact.evals.fidelity import LogitsRecorder, compute_token_kl
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.offload.block_store import BlockStore, BlockTensors
from kvcompact.offload.disk_cache import DiskCache
from kvcompact.settings import PAGE_SLOTS, parse_token_count
from kvcompact.tokenization.chat import get_common_prefix_length
from kvcompact.tokenization.prompt import Prompt

TURNS = 10
CHECKPOINT_TOKENS = 4096
INT4_RAW_TOKENS = 128
EXTRA_POOL_TOKENS = 3000
OFFLOAD_POOL_TOKENS = 2000


@dataclass
class Reply:
    question: Question
    turn: int
    prompt_ids: list[int]
    output_ids: list[int]
    logits: Tensor  # [output tokens, vocab_size]
    kv_bytes: int
    host_bytes: int


class RecordingEngine(NativeEngine):
    """Keeps the logits of the requests from `add_unsaved`."""

    recorder: LogitsRecorder

    def add_unsaved(self, token_ids: list[int], max_tokens: int, num_scored: int = 0) -> Request:
        """Queue a request that reads the disk cache, and saves nothing that another arm could then read."""
        request = self.create_request(Prompt(token_ids, 0), SamplingParams(max_tokens), num_scored, owner=None)
        return self.recorder.watch_request(self.add_request(request))

    def pop_logits(self, request: Request) -> Tensor:
        return self.recorder.pop_output(request).logits


class Int4BlockStore(BlockStore):
    """Rounds the blocks in `block_hashes` as KIVI does: keys per channel and values per token, each with an offset."""

    block_hashes: set[str]

    def load_block(self, hasher: BlockHasher, block_hash: str) -> BlockTensors | None:
        tensors = super().load_block(hasher, block_hash)
        if tensors and block_hash in self.block_hashes:
            for name, dim in (("keys", 1), ("values", 2)):
                pages = tensors[name].unflatten(0, (-1, PAGE_SLOTS))
                tensors[name] = round_to_int4(pages, dim, group_size=pages.shape[dim]).flatten(0, 1)
        return tensors


class Experiment:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        model, self.chat = load_model(EngineArgs(model=options.model, dtype=options.dtype))
        assert isinstance(model, TransformersModel)
        self.model = model
        roles = "user", "assistant", "user"
        messages = [{"role": role, "content": "@@"} for role in roles]
        template = self.chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        self.header, _, self.turn_separator, self.footer = str(template).split("@@")
        self.context = build_context(
            options.kinds, options.tokens - 100, lambda text: len(self.encode_text(text)), options.seed
        )
        self.context_ids = self.encode_text(self.header + self.context.text)
        self.full_engine = self.create_engine(EngineArgs())

    def encode_text(self, text: str) -> list[int]:
        return list(self.chat.tokenizer.encode(text, add_special_tokens=False))

    def create_engine(self, args: EngineArgs) -> RecordingEngine:
        num_context_tokens = OFFLOAD_POOL_TOKENS if args.kv == "offload" else self.options.tokens
        kv_memory = self.model.get_uncompacted_bytes(num_context_tokens + EXTRA_POOL_TOKENS)
        host_memory = self.model.get_uncompacted_bytes(2 * self.options.tokens) if args.kv == "offload" else None
        config = create_engine_config(
            replace(args, speculation=False, overlap_scheduling=False, kv_memory=kv_memory, host_memory=host_memory),
            self.model,
            None,
        )
        engine = RecordingEngine(config, self.model, None, self.chat, DiskCache(self.options.cache, 2**36))
        engine.forward_hook = engine.recorder = LogitsRecorder()
        if not (config.offload and (config.offload.sparse_prefill or config.offload.int8)):
            engine.cache_key = self.model.cache_identity.encode()
        return engine

    def create_arm(self, arm: str) -> RecordingEngine:
        if arm != "int4":
            overrides = {name: json.loads(value) for name, value in re.findall(r":(\w+)=([^:]+)", arm)}
            return self.create_engine(EngineArgs(kv="offload", **overrides))
        engine = self.create_engine(EngineArgs())
        hasher = engine.create_request(Prompt(self.context_ids, 0), SamplingParams(1)).block_hasher
        assert hasher
        store = Int4BlockStore(engine.block_store.disk_cache)
        columns = range(1, (len(self.context_ids) - INT4_RAW_TOKENS) // PAGE_SLOTS)
        store.block_hashes = {hasher.hash_page_column(column, "raw") for column in columns}
        vars(engine.block_store)["load_block"] = store.load_block
        return engine

    def prefill_context(self) -> None:
        engine = self.full_engine
        for end in (*range(CHECKPOINT_TOKENS, len(self.context_ids), CHECKPOINT_TOKENS), len(self.context_ids)):
            engine.run_until_finished([engine.add_prompt(Prompt(self.context_ids[:end], 0), SamplingParams(1))])
            engine.block_store.flush()
            print(f"prefilled {end:,} of {len(self.context_ids):,} tokens", flush=True)

    def select_conversations(self) -> list[list[Question]]:
        """Draw the questions evenly from the kinds in the context."""
        options = self.options
        rng = random.Random(options.question_seed)
        shuffled = rng.sample(self.context.questions, len(self.context.questions))

        def draw_questions(is_open: bool, num_questions: int) -> list[Question]:
            by_kind = [
                [q for q in shuffled if q.kind == kind and (q.answer is None) == is_open] for kind in options.kinds
            ]
            ranked = [(rank, rng.random(), q) for questions in by_kind for rank, q in enumerate(questions)]
            return [question for *_, question in sorted(ranked)[:num_questions]]

        copies = [question for question in shuffled if question.kind == "copy"]
        long_copies = [question for question in copies if len(self.encode_text(question.answer or "")) >= COPY_TOKENS]
        single_turns = [*draw_questions(True, options.open_questions), *long_copies[: options.copies]]
        return [*map(list, batched(draw_questions(False, options.questions), TURNS)), *([q] for q in single_turns)]

    def generate_replies(self, engine: RecordingEngine, conversations: list[list[Question]]) -> list[Reply]:
        """Run the conversations in one batch, turn by turn. Each turn's history has the engine's own replies."""
        histories = [self.context_ids + self.encode_text("\n\n") for _ in conversations]
        replies = []
        for turn in range(TURNS):
            requests = {}
            for index, conversation in enumerate(conversations):
                if turn < len(conversation):
                    question = conversation[turn]
                    token_ids = histories[index] + self.encode_text(
                        question.text + self.footer + question.answer_prefix
                    )
                    requests[index] = engine.add_unsaved(token_ids, self.count_answer_tokens(question))
            engine.run_until_finished(requests.values())
            for index, request in requests.items():
                prompt_ids = request.token_ids[: request.num_prompt_tokens]
                output = request.output_token_ids, engine.pop_logits(request), request.kv_bytes, request.host_bytes
                replies.append(Reply(conversations[index][turn], turn + 1, prompt_ids, *output))
                history = request.token_ids[:-1] if request.finish_reason == "stop" else request.token_ids
                histories[index] = history + self.encode_text(self.turn_separator)
        return replies

    def count_answer_tokens(self, question: Question) -> int:
        if question.answer is None:
            return OPEN_ANSWER_TOKENS
        return COPY_TOKENS if question.kind == "copy" else len(self.encode_text(question.answer)) + 4

    def is_correct(self, reply: Reply) -> bool | None:
        """A copy must be exact for all of its tokens. Other answers are searched for without commas and spaces."""
        answer = reply.question.answer
        text = self.chat.decode(reply.output_ids)
        if answer is None:
            return None
        if reply.question.kind == "copy":
            return len(reply.output_ids) == COPY_TOKENS and answer.strip().startswith(text.strip())
        return re.sub(r"[\s,]", "", answer) in re.sub(r"[\s,]", "", text)

    def compare_replies(self, reply: Reply, full_reply: Reply) -> dict[str, Any]:
        expected = full_reply.logits
        if (reply.prompt_ids, reply.output_ids) != (full_reply.prompt_ids, full_reply.output_ids):
            request = self.full_engine.add_unsaved(reply.prompt_ids + reply.output_ids, 0, len(reply.output_ids))
            expected = self.full_engine.pop_logits(self.full_engine.run_until_finished([request])[0])
        return {
            **asdict(reply.question),
            "turn": reply.turn,
            "output": self.chat.decode(reply.output_ids),
            "full_output": self.chat.decode(full_reply.output_ids),
            "correct": self.is_correct(reply),
            "full_correct": self.is_correct(full_reply),
            "is_full_greedy": expected.argmax(-1).tolist() == reply.output_ids,  # Given the arm's own history.
            "equal_tokens": get_common_prefix_length(reply.output_ids, full_reply.output_ids),
            "full_tokens": len(full_reply.output_ids),
            "kl": compute_token_kl(expected, reply.logits)[1:].tolist(),
            "kv_bytes": reply.kv_bytes,
            "full_kv_bytes": full_reply.kv_bytes,
            "host_bytes": reply.host_bytes,
        }


def summarize_rows(rows: list[dict[str, Any]]) -> str:
    divergences = [value for row in rows for value in row["kl"]]
    right_rows = [row for row in rows if row["full_correct"]]
    return (
        f"KL {statistics.fmean(divergences or [0]):.4f} over {len(divergences):5} tokens of {len(rows):3} replies; "
        f"kept {sum(row['correct'] for row in right_rows)} of {len(right_rows)} right answers, "
        f"{sum(row['equal_tokens'] == row['full_tokens'] for row in rows)} replies equal, "
        f"gained {sum(bool(row['correct'] and not row['full_correct']) for row in rows)}"
    )


def print_summary(title: str, rows: list[dict[str, Any]]) -> None:
    groups = {kind: [row for row in rows if row["kind"] == kind] for kind in (*SECTION_BUILDERS, "copy")}
    groups["turn 10"] = [row for row in rows if row["turn"] == TURNS]
    groups["all but copy"] = [row for row in rows if row["kind"] != "copy"]
    device_ratio = sum(row["full_kv_bytes"] for row in rows) / sum(row["kv_bytes"] for row in rows)
    print(f"{title}: {device_ratio:.1f}x fewer device bytes as stored")
    for name, group in groups.items():
        if group:
            print(f"  {name:13}{summarize_rows(group)}", flush=True)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that `Experiment` needs for its context."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=parse_token_count, default="8k", help="the length of the context")
    parser.add_argument("--kinds", nargs="+", choices=SECTION_BUILDERS, default=list(SECTION_BUILDERS))
    parser.add_argument("--seed", type=int, default=0, help="of the context")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cache", type=Path, default=Path("results/offload/kv"), help="for the context's KV")
    return parser


def parse_options() -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("--arms", nargs="*", default=["offload", "int4"], help="int4, or offload[:OPTION=VALUE...]")
    parser.add_argument("--questions", type=int, default=40, help="questions with a reference answer")
    parser.add_argument("--open-questions", type=int, default=9)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--question-seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a JSON Lines file, to which each reply's row is appended")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    experiment = Experiment(options)
    experiment.prefill_context()
    conversations = experiment.select_conversations() if options.arms else []
    full_replies = experiment.generate_replies(experiment.full_engine, conversations)
    for arm in options.arms:
        engine = experiment.create_arm(arm)
        replies = experiment.generate_replies(engine, conversations)
        num_queries = sum(len(reply.output_ids) - 1 for reply in replies) * experiment.model.config.num_global_heads
        num_fetched = engine.count_fetched_tokens() / num_queries
        del engine
        setting = {"model": options.model, "tokens": options.tokens, "arm": arm, "fetched": num_fetched}
        rows = [setting | experiment.compare_replies(*pair) for pair in zip(replies, full_replies, strict=True)]
        print_summary(f"{arm}, {num_fetched:.0f} tokens fetched per KV head", rows)
        if options.out:
            with options.out.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    main()
