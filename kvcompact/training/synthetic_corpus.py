"""Generates training text with the model itself, for a run without `--data`."""

import json
import random
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kvcompact.config.args import EngineArgs
from kvcompact.config.compaction import get_default_span_size
from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.factory import create_engine_config
from kvcompact.engine.native import NativeEngine
from kvcompact.errors import InputError, format_option
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.settings import ProgressCallback
from kvcompact.storage import write_atomically
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.training import facts
from kvcompact.training.corpus import MIN_CHARACTERS, Corpus

PROMPT_TEMPLATES = (
    "Write a story about {name}, a {job} in {city}, and a {item}.",
    "Write a chapter of an old novel, with dialogue, in which {name} finds a {item} in the {location}.",
    "Write an encyclopedia article on the history of {city}, with names and dates.",
    "Write an encyclopedia article about the {animal}.",
    "Write a biography of {name}, a famous {job}, with dates and places.",
    "Write a news report from {city} about a {item}.",
    "Write a letter from {name} describing a journey to {city}.",
    "Write an essay arguing that every {job} should {pastime}.",
    "Explain how a {item} is made.",
)
NUM_CONCURRENT_REQUESTS = 32
SAVE_INTERVAL_SECONDS = 15


@dataclass
class _GenerationState:
    """The progress of generation. The field names are the keys of the file from which a killed run resumes."""

    texts: list[str] = field(default_factory=list)
    seconds: float = 0.0
    tokens: int = 0


def generate_corpus(
    model: TransformersModel,
    tokenizer: ChatTokenizer,
    state_directory: Path,
    max_seconds: float,
    max_tokens: float,
    seed: int,
    progress: ProgressCallback,
) -> Corpus:
    """Sample text up to `max_seconds` or `max_tokens`. The text of a killed run in `state_directory` counts too."""
    state_path = state_directory / "text.json"
    state = _GenerationState(**json.loads(state_path.read_text())) if state_path.exists() else _GenerationState()
    engine = NativeEngine(create_engine_config(EngineArgs(prefix_cache=False), model, None), model)
    rng = random.Random(f"{seed} {state.tokens}")
    max_output_tokens = get_default_span_size(model.config.max_position_embeddings) // 2
    resumed_texts = state.texts
    start_time = time.monotonic() - state.seconds
    last_save_seconds = state.seconds
    requests: list[Request] = []

    def save_state() -> None:
        state.texts = [*resumed_texts, *(tokenizer.decode(request.output_token_ids) for request in requests)]
        write_atomically(state_path, json.dumps(asdict(state)).encode())

    def get_completed_fraction() -> float:
        # Even the shortest run needs enough text for a held-out split.
        return min(max(state.seconds / max_seconds, state.tokens / max_tokens), state.tokens / MIN_CHARACTERS)

    unfinished_requests: list[Request] = []
    while get_completed_fraction() < 1:
        while len(unfinished_requests) < NUM_CONCURRENT_REQUESTS:
            prompt = tokenizer.encode_messages([{"role": "user", "content": _sample_prompt(rng)}])
            sampling_params = SamplingParams(max_output_tokens, temperature=0.8, seed=rng.getrandbits(63))
            requests.append(engine.add_prompt(prompt, sampling_params))
            unfinished_requests.append(requests[-1])
        state.tokens += len(engine.step())
        for request in unfinished_requests:
            if request.error:
                raise request.error
        unfinished_requests = [request for request in unfinished_requests if not request.finish_reason]
        state.seconds = time.monotonic() - start_time
        if state.seconds - last_save_seconds > SAVE_INTERVAL_SECONDS:
            save_state()
            last_save_seconds = state.seconds
        progress("generating", min(1, get_completed_fraction()), f"{state.tokens:,} tokens")
    save_state()
    prose = "\n\n".join(text.strip() for text in state.texts)
    if len(prose.strip()) < MIN_CHARACTERS // 2:
        raise InputError(
            f"{model.name} generated {len(prose.strip())} characters of text; training needs at least "
            f"{MIN_CHARACTERS // 2:,}: pass {format_option('data')}"
        )
    return Corpus(prose)


def _sample_prompt(rng: random.Random) -> str:
    return rng.choice(PROMPT_TEMPLATES).format(
        name=rng.choice(facts.NAMES),
        job=rng.choice(facts.JOBS),
        city=rng.choice(facts.CITIES),
        item=f"{rng.choice(facts.ADJECTIVES)} {rng.choice(facts.OBJECTS)}",
        location=rng.choice(facts.LOCATIONS),
        animal=rng.choice(facts.ANIMALS),
        pastime=rng.choice(facts.PASTIMES),
    )
