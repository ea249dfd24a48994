"""Converts the keyword arguments of an `LLM` call to a `GenerationRequest`. They have the Chat Completions names."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any

from kvcompact.core.sampling import SamplingParams
from kvcompact.errors import InputError, OptionError
from kvcompact.messages import Json
from kvcompact.serving.output_options import CHAT_OPTIONS, build_chat_input, read_response_schema
from kvcompact.serving.protocol import ChatInput, GenerationRequest

_SAMPLING_OPTIONS = tuple(sampling_field.name for sampling_field in fields(SamplingParams))
_REQUEST_OPTIONS = ("stop", "response_format", "cache_salt", *_SAMPLING_OPTIONS)
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "stop": (str, list, tuple),
    "cache_salt": (str,),
    "tools": (list, tuple),
    "reasoning_effort": (str,),
    "chat_template_kwargs": (Mapping,),
    "logit_bias": (Mapping,),
    "stop_token_ids": (Collection,),
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "top_logprobs"), (Integral,)),
    **dict.fromkeys(
        ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"), (Real,)
    ),
}


def build_chat_request(conversations: Iterable[Any], options: Json) -> GenerationRequest:
    """Each of `conversations` is a list of messages, or the text of one user message."""
    options = _validate_options(options, (*CHAT_OPTIONS, *_REQUEST_OPTIONS))
    prefers_no_reasoning = "enable_thinking" not in options.get("chat_template_kwargs", {})
    prompts = [
        replace(build_chat_input(_read_conversation(conversation), options), prefers_no_reasoning=prefers_no_reasoning)
        for conversation in conversations
    ]
    return build_request(prompts, {name: value for name, value in options.items() if name not in CHAT_OPTIONS})


def build_request(prompts: Sequence[ChatInput | str | list[int]], options: Json) -> GenerationRequest:
    """A sampling option that is not in `options` has the default of `SamplingParams`, not the checkpoint's."""
    options = _validate_options(options, _REQUEST_OPTIONS)
    stop = options.pop("stop", ())
    stop_strings = [stop] if isinstance(stop, str) else stop
    if not all(isinstance(stop_string, str) for stop_string in stop_strings):
        raise OptionError("stop", f"must be a string or a list of strings, not {reprlib.repr(stop)}")
    schema = read_response_schema(options.pop("response_format", None))
    cache_salt = options.pop("cache_salt", "")
    return GenerationRequest(
        prompts,
        sampling=vars(SamplingParams(**options)),
        stop=[stop_string for stop_string in stop_strings if stop_string],
        schema=schema,
        cache_salt=cache_salt,
    )


def _validate_options(options: Json, names: Sequence[str]) -> Json:
    """Return the options that are not None."""
    for name, value in options.items():
        if name not in names:
            raise OptionError(name, f"is not an option of this method: choose from {', '.join(names)}")
        expected_types = _OPTION_TYPES.get(name, (object,))
        if value is not None and not isinstance(value, expected_types):
            type_names = " or ".join(expected_type.__name__ for expected_type in expected_types)
            raise OptionError(name, f"must be of type {type_names}, not {reprlib.repr(value)}")
    return {name: value for name, value in options.items() if value is not None}


def _read_conversation(conversation: Any) -> list[Any]:
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    if not (isinstance(conversation, Sequence) and conversation):
        raise InputError(f"messages must be a string or a non-empty list, not {reprlib.repr(conversation)}")
    return [dict(message) if isinstance(message, Mapping) else message for message in conversation]
