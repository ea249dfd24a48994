"""Answers questions with a press. `KvpressClient` runs this file in the environment of kvpress, without kvcompact.

Jobs arrive on standard input and results leave on standard output, both as pickled dictionaries.
"""

import dataclasses
import os
import pickle
import sys
import time
from importlib.metadata import version
from types import ModuleType
from typing import Any

if tuple(map(int, version("transformers").split(".")[:2])) < (5, 3):
    # These releases, which kvpress needs, cannot import a recent `kernels`. It is optional for them.
    sys.modules["kernels"] = None  # type: ignore[assignment]
# kvpress imports a release of `fire` that fails from Python 3.13 on, and uses it only for a command line of its own.
sys.modules["fire"] = ModuleType("fire")

import kvpress  # noqa: E402
import torch  # noqa: E402
from transformers import AutoModelForCausalLM, DynamicCache  # noqa: E402

Json = dict[str, Any]


class PressError(Exception):
    """The name of a press, or one of its options, is invalid."""


def create_press(specs: list[tuple[str, Json]], eviction_fraction: float, num_sink_tokens: int) -> Any:
    """Create the presses of `specs`, of which each wraps the next.

    `num_sink_tokens` must cover the chat template's header, or the accuracy roughly halves.
    """
    press = None
    for name, options in reversed(specs):
        press_class = getattr(kvpress, name.removesuffix("Press") + "Press", None)
        if not (isinstance(press_class, type) and dataclasses.is_dataclass(press_class)):
            names = (name.removesuffix("Press") for name in kvpress.__all__ if name.endswith("Press"))
            raise PressError(f"kvpress has no press {name!r}: choose from {', '.join(sorted(names))}")
        if "Decoding" in name:
            raise PressError(f"{name} compresses during decoding, but an arm compresses its context only")
        field_names = {field.name for field in dataclasses.fields(press_class) if field.init}
        defaults = {"press": press} if press else {"compression_ratio": eviction_fraction, "n_sink": num_sink_tokens}
        try:
            press = press_class(**{key: value for key, value in defaults.items() if key in field_names} | options)
        except (TypeError, ValueError, AssertionError) as error:
            raise PressError(f"cannot create {press_class.__name__} with the options {options}: {error}") from None
    return press


def load_model(name: str, dtype: str, device: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).requires_grad_(False)
    for module in model.modules():
        # Presses assume logits scaled by head_dim ** -0.5. Moving another scale into the queries keeps the outputs.
        if hasattr(module, "q_proj") and hasattr(module, "scaling") and not hasattr(module, "q_norm"):
            for parameter in module.q_proj.parameters():
                parameter *= module.scaling * module.head_dim**0.5
            module.scaling = module.head_dim**-0.5
    return model


def get_synchronized_time(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def answer_question(model: Any, cache: Any, start_position: int, question: Json, eos_token_ids: list[int]) -> Json:
    """Return the greedy output, and the logits that predict each list of `forced_token_ids`. `cache` is restored."""
    context_kv = [(layer.keys, layer.values) for layer in cache.layers]
    attention = model.model.layers[0].self_attn
    chunk_size = model.config.max_position_embeddings
    if any(layer.self_attn.masked_key_indices is not None for layer in model.model.layers):
        # kvpress masks a slot with a key that opposes all of a step's queries, which may not exist for many queries.
        chunk_size = max(1, attention.head_dim // (2 * getattr(attention, "num_key_value_groups", 1)))

    def compute_logits(token_ids: list[int], offset: int, num_logits: int) -> torch.Tensor:
        """Append `token_ids`, which start `offset` tokens after the context."""
        if not offset:
            for layer, (keys, values) in zip(cache.layers, context_kv, strict=True):
                layer.keys = keys
                layer.values = values
        input_ids = torch.tensor([token_ids], device=model.device)
        positions = start_position + offset + torch.arange(len(token_ids), device=model.device)[None]
        logits = [
            model(chunk_ids, position_ids=chunk_positions, past_key_values=cache, logits_to_keep=num_logits).logits[0]
            for chunk_ids, chunk_positions in zip(
                input_ids.split(chunk_size, 1), positions.split(chunk_size, 1), strict=True
            )
        ]
        return torch.cat(logits)[-num_logits:].float()

    question_ids = question["token_ids"]
    start_time = get_synchronized_time(model)
    output_ids = [int(compute_logits(question_ids, 0, 1).argmax())]
    first_token_seconds = get_synchronized_time(model) - start_time
    while len(output_ids) < question["max_new_tokens"] and output_ids[-1] not in eos_token_ids:
        output_ids.append(int(compute_logits(output_ids[-1:], len(question_ids) + len(output_ids) - 1, 1).argmax()))
    forced_logits = {
        name: compute_logits(question_ids + token_ids[:-1], 0, len(token_ids)).cpu().numpy()
        for name, token_ids in question["forced_token_ids"].items()
    }
    for layer, (keys, values) in zip(cache.layers, context_kv, strict=True):
        layer.keys = keys
        layer.values = values
    return {"output_token_ids": output_ids, "first_token_s": first_token_seconds, "logits": forced_logits}


@torch.no_grad()
def run_job(model: Any, press: Any, job: Json) -> Json:
    # Only eager attention returns the weights that this press reads.
    needs_weights = any(name.startswith("ObservedAttention") for name, _ in job["specs"])
    model.set_attn_implementation("eager" if needs_weights else "sdpa")
    attention_modules = [layer.self_attn for layer in model.model.layers]
    for module in attention_modules:
        module.masked_key_indices = None
    cache = DynamicCache()
    cache.has_previous_state = True  # The attention-only Granite 4 models read this attribute of a hybrid cache.
    start_time = get_synchronized_time(model)
    with press(model):
        model.model(input_ids=torch.tensor([job["context_token_ids"]], device=model.device), past_key_values=cache)
    prefill_seconds = get_synchronized_time(model) - start_time
    # A press with uneven heads masks the evicted slots instead of removing them.
    masks = [module.masked_key_indices for module in attention_modules]
    num_slots = sum(layer.keys.shape[1] * layer.keys.shape[2] for layer in cache.layers)
    num_slots -= sum(len(mask[0]) for mask in masks if mask is not None)
    moves_positions = isinstance(press, (kvpress.KeyRerotationPress, kvpress.RestoreKVPress))
    start_position = cache.get_seq_length() if moves_positions else len(job["context_token_ids"])
    answers = [
        answer_question(model, cache, start_position, question, job["eos_token_ids"]) for question in job["questions"]
    ]
    return {"prefill_s": prefill_seconds, "kv_slots": num_slots, "answers": answers}


def main() -> None:
    result_file = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print to standard output.
    model = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        job = pickle.load(sys.stdin.buffer)
        result: Json = {"versions": {name: version(name) for name in ("kvpress", "transformers", "torch")}}
        try:
            press = create_press(job["specs"], job["eviction_fraction"], job["num_sink_tokens"])
        except PressError as error:
            result["error"] = str(error)
        else:
            if job["questions"]:
                model = model or load_model(*sys.argv[1:])
                result |= run_job(model, press, job)
                torch.cuda.empty_cache()
        pickle.dump(result, result_file)
        result_file.flush()


if __name__ == "__main__":
    main()
