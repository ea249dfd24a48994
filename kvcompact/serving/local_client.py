"""The `GenerationClient` for an engine in this process: the native engine, vLLM or llama.cpp."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from threading import Event

from llguidance.hf import from_tokenizer

from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.base import BaseEngine
from kvcompact.errors import OptionError, translate_load_errors
from kvcompact.messages import Json, read_messages
from kvcompact.serving.conversation_dates import ConversationDates
from kvcompact.serving.engine_loop import EngineLoop, RequestOutput
from kvcompact.serving.grammar import Grammar, OutputSpec
from kvcompact.serving.output_parser import OutputParser
from kvcompact.serving.output_processor import OutputProcessor
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.serving.protocol import ChatInput, ChoiceDelta, GenerationRequest, MetricSample
from kvcompact.serving.response_format import HERMES_FORMAT
from kvcompact.tokenization.chat import DATE_VARIABLE, ChatTokenizer
from kvcompact.tokenization.prompt import Prompt

# Applies to a request without `max_tokens`, and is reduced to what fits in the page pool.
DEFAULT_MAX_TOKENS = 8192
# This many final tokens of a prompt include all that a chat template writes of the reply.
PROMPT_TAIL_TOKENS = 32


@dataclass(frozen=True)
class _RenderedInput:
    """A tokenized prompt, with the information needed to constrain and parse its reply."""

    prompt: Prompt
    output_spec: OutputSpec
    checkpoint_template: Json | None = None  # Parses the reply instead of the formats of `output_spec`.
    prompt_tail: str = ""  # The end of the prompt, which `checkpoint_template` reads before the reply.

    def create_parser(self, is_streamed: bool) -> OutputParser:
        return OutputParser(self.output_spec, self.checkpoint_template, self.prompt_tail, is_streamed)


class LocalClient:
    def __init__(self, engine: BaseEngine, chat_tokenizer: ChatTokenizer) -> None:
        model = engine.model
        hf_tokenizer = chat_tokenizer.tokenizer
        self._engine = engine
        self._engine_loop = EngineLoop(engine)
        self._chat_tokenizer = chat_tokenizer
        self._renderer = PromptRenderer(chat_tokenizer)
        self._dates = ConversationDates(engine.block_store)
        call_format = self._renderer.response_format.tool_call_format or HERMES_FORMAT
        call_stop_token_id = hf_tokenizer.get_added_vocab().get(call_format.stop_marker)
        self._eos_token_ids = sorted({*model.eos_token_ids, hf_tokenizer.eos_token_id, call_stop_token_id} - {None})
        with translate_load_errors(f"the tokenizer of {model.name}"):
            vocab_size = max(model.vocab_size, len(hf_tokenizer))
            self._byte_tokenizer = from_tokenizer(hf_tokenizer, vocab_size, self._eos_token_ids)
        self._special_tokens = {
            token_id: token.content for token_id, token in hf_tokenizer.added_tokens_decoder.items() if token.special
        }
        self._default_sampling: Json = {"temperature": 1.0} | model.default_sampling_params

    def get_settings(self) -> Json:
        config = self._engine.config
        has_compactor = self._engine.compactor is not None
        window = config.compaction.raw_window_size if has_compactor else None
        if config.offload:
            window = config.offload.raw_window_size
        return {
            "max_model_len": self._engine.get_max_sequence_length(),
            "backend": self._engine.model.backend,
            "kv": config.kv,
            "ratio": config.compaction.ratio if has_compactor else None,
            "window": window,
            "default_sampling": self._default_sampling,
        }

    def collect_metrics(self) -> list[MetricSample]:
        return self._engine_loop.collect_metrics()

    def run_loop(self, stop_event: Event) -> None:
        self._engine_loop.run_until_stopped(stop_event)

    async def start_generation(self, request: GenerationRequest) -> "_LocalStream":
        return _LocalStream(self._engine_loop, await asyncio.to_thread(self.create_output_processors, request))

    def create_output_processors(
        self, request: GenerationRequest, context: Request | None = None
    ) -> list[OutputProcessor]:
        """Validate `request`, and return one processor per choice, each with an engine request not yet submitted.

        With a pinned `context`, each prompt continues it.
        """
        processors: list[OutputProcessor] = []
        grammar = None
        grammar_spec = None
        num_context_tokens = len(context.token_ids) if context else 0
        owner = request.owner_id if request.store else None
        dates: dict[str, datetime] = {}
        for prompt_input in request.prompts:
            if isinstance(prompt_input, ChatInput) and self._renderer.response_format.uses_identifier("strftime_now"):
                date_key, date = self._dates.find_date(read_messages(prompt_input.messages), request.cache_salt)
                dates[date_key] = date
                variables = {**prompt_input.chat_template_kwargs, DATE_VARIABLE: date}
                prompt_input = replace(prompt_input, chat_template_kwargs=variables)
            rendered = self._render_input(prompt_input, request.schema)
            spec = rendered.output_spec
            params = self._build_sampling_params(request, rendered)
            if spec != grammar_spec:  # Prompts with equal specifications share one compiled grammar.
                grammar_spec = spec
                vocab_size = self._engine.model.vocab_size
                grammar = Grammar(self._byte_tokenizer, vocab_size, spec) if spec.is_constrained else None
            num_prompt_tokens = len(rendered.prompt.token_ids)
            parsers = [rendered.create_parser(request.stream) for _ in range(request.n)]
            skipped_token_ids = {
                token_id for token_id, text in self._special_tokens.items() if text not in parsers[0].markup
            }
            for sample_index, parser in enumerate(parsers):
                choice_params = params if params.seed is None else replace(params, seed=params.seed + sample_index)
                num_scored_tokens = num_prompt_tokens - 1 if request.echo and request.logprobs else 0
                constraint = grammar.clone_for_request(num_context_tokens + num_prompt_tokens) if grammar else None
                if context:
                    engine_request = self._engine.create_continuation(
                        context, rendered.prompt.token_ids, choice_params, num_scored_tokens, constraint
                    )
                else:
                    engine_request = self._engine.create_request(
                        rendered.prompt, choice_params, num_scored_tokens, constraint, request.cache_salt, owner
                    )
                processors.append(
                    OutputProcessor(
                        len(processors), engine_request, request, self._byte_tokenizer, skipped_token_ids, parser
                    )
                )
        for date_key, date in dates.items():
            self._dates.save_date(date_key, date, owner)
        return processors

    def _render_input(self, prompt_input: ChatInput | str | list[int], schema: Json | None) -> _RenderedInput:
        max_model_len = self._engine.create_schedule(0).max_model_len
        if isinstance(prompt_input, ChatInput):
            return self._render_chat(prompt_input, schema, max_model_len)
        spec = OutputSpec(schema, is_constrained=schema is not None)
        if isinstance(prompt_input, str):
            return _RenderedInput(self._chat_tokenizer.encode_raw(prompt_input, max_model_len), spec)
        return _RenderedInput(Prompt(prompt_input, 0), spec)

    def _render_chat(self, chat_input: ChatInput, schema: Json | None, max_model_len: int) -> _RenderedInput:
        if chat_input.prefill and (schema is not None or chat_input.requires_tool_call):
            raise OptionError("messages", "cannot be continued under a JSON schema or a required tool call")
        response_format = self._renderer.response_format
        spec = OutputSpec(
            schema,
            chat_input.allowed_tools,
            response_format.tool_call_format or HERMES_FORMAT,
            chat_input.requires_tool_call,
            response_format.reasoning_format,
            is_continuation=chat_input.prefill is not None,
            is_constrained=chat_input.is_constrained(schema),
        )
        prompt = self._renderer.render_prompt(chat_input, schema, max_model_len)
        prefill = chat_input.prefill.text if chat_input.prefill else ""
        num_tail_tokens = PROMPT_TAIL_TOKENS + len(prefill.encode())
        prompt_tail = self._byte_tokenizer.decode_str(prompt.token_ids[-num_tail_tokens:])
        if reasoning := spec.reasoning_format:
            markup = prompt_tail.rstrip().removesuffix(prefill.strip()).rstrip()
            is_open = markup.endswith(reasoning.start_marker) or prefill.lstrip().startswith(reasoning.start_marker)
            spec = replace(
                spec,
                starts_in_reasoning=is_open and reasoning.end_marker not in prefill,
                allows_reasoning=not (spec.is_continuation or markup.endswith(reasoning.end_marker)),
            )
        checkpoint_template = None if spec.is_constrained else response_format.checkpoint_template
        if checkpoint_template and ("tool_calls" in checkpoint_template["fields"] or not spec.tools):
            return _RenderedInput(prompt, spec, checkpoint_template, prompt_tail)
        return _RenderedInput(prompt, spec)

    def _build_sampling_params(self, request: GenerationRequest, rendered: _RenderedInput) -> SamplingParams:
        options = self._default_sampling | dict(request.sampling)
        if "max_tokens" not in options or request.clamp_max_tokens:
            max_tokens = options.get("max_tokens", DEFAULT_MAX_TOKENS)
            options["max_tokens"] = self._engine.get_max_output_tokens(rendered.prompt, max_tokens)
        params = SamplingParams(**options)
        for name in ("ignore_eos", "min_tokens"):
            if rendered.output_spec.is_constrained and (value := getattr(params, name)):
                problem = (
                    f"is {json.dumps(value)}, which is not supported when a schema determines where the reply ends"
                )
                raise OptionError(name, problem)
        if params.ignore_eos:
            return params
        return replace(params, stop_token_ids=(*params.stop_token_ids, *self._eos_token_ids))


class _LocalStream:
    """Submits the engine requests of `processors`, and converts their outputs to deltas on the caller's event loop."""

    def __init__(self, engine_loop: EngineLoop, processors: list[OutputProcessor]) -> None:
        self._engine_loop = engine_loop
        self._event_loop = asyncio.get_running_loop()
        self._unfinished_processors = {processor.engine_request: processor for processor in processors}
        self._outputs: asyncio.Queue[RequestOutput] = asyncio.Queue()
        engine_loop.submit_requests(list(self._unfinished_processors), self._enqueue_output)

    async def __aiter__(self) -> AsyncIterator[ChoiceDelta]:
        while self._unfinished_processors:
            request, sampled_tokens, is_final = await self._outputs.get()
            if is_final and request.error:
                raise request.error
            processor = self._unfinished_processors.pop(request) if is_final else self._unfinished_processors[request]
            delta = processor.process_tokens(sampled_tokens, is_final)
            if processor.is_stopped:
                self._engine_loop.abort_request(request)
            yield delta

    def close(self) -> None:
        for request in self._unfinished_processors:
            self._engine_loop.abort_request(request)

    def _enqueue_output(self, output: RequestOutput) -> None:
        """Called on the engine's thread."""
        with suppress(RuntimeError):  # The event loop is closed, because the server has shut down.
            self._event_loop.call_soon_threadsafe(self._outputs.put_nowait, output)
