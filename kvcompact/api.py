"""The Python API: text in, text out."""

import reprlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from kvcompact.compactors.base import Compactor
from kvcompact.compactors.registry import get_method_name
from kvcompact.config.args import EngineArgs
from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.factory import create_engine, load_model
from kvcompact.errors import ConfigError, InputError, format_option
from kvcompact.models.info import ModelInfo
from kvcompact.plugins import find_source_file
from kvcompact.serving.call_options import build_chat_request, build_request
from kvcompact.serving.offline import Completion as Completion
from kvcompact.serving.offline import CompletionStream, iter_chunks, join_chunks
from kvcompact.serving.protocol import GenerationRequest
from kvcompact.settings import DEFAULT_MODEL, DEFAULT_RATIO, NO_RATIO_KV_METHODS, Ratio, parse_bytes, parse_token_count
from kvcompact.tokenization.chat import ChatTokenizer, Message
from kvcompact.tokenization.prompt import Prompt

if TYPE_CHECKING:
    from kvcompact.serving.local_client import LocalClient

# The default number of tokens reserved after a context, for a question and its answer.
DEFAULT_HEADROOM = 1024


type Conversation = str | Sequence[Message]


class LLM:
    """A model with a paged KV cache, which the method `kv` compacts or offloads."""

    def __init__(
        self,
        model: str | Path | tuple[ModelInfo, ChatTokenizer] = DEFAULT_MODEL,
        *,
        kv: str | type[Compactor] = "none",
        ratio: Ratio | None = None,
        window: int | str | None = None,
        max_context: int | str | None = None,
        squeeze: float | None = None,
        int8: bool = False,
        uniform: bool = False,
        compactor: str | Path | None = None,
        kv_memory: int | str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        prefix_cache: bool = True,
        disk_cache: int | str | None = None,
        quantize: str | None = None,
        backend: str = "native",
        backend_options: Mapping[str, Any] | None = None,
        compaction_interval: int | str | None = None,
        compile: bool | None = None,
        host_memory: int | str | None = None,
        fetch_threshold: float | None = None,
        sketch_bits: float | None = None,
        sparse_prefill: bool | None = None,
        host_file: bool | None = None,
        speculation: bool | None = None,
    ) -> None:
        """`model` is a hub name, a directory, a GGUF file, or another LLM's `(model, template)` to share weights."""
        compactor_class = None
        if not isinstance(kv, str):
            compactor_class = kv
            kv = get_method_name(compactor_class)
            # Saved KV is keyed by the method's source file, which says nothing about a closure or a notebook's cell.
            if disk_cache and ("<locals>" in compactor_class.__qualname__ or not find_source_file(compactor_class)):
                raise ConfigError(f"disk_cache needs {compactor_class.__name__} to be at the top level of a .py file")
        if kv != "none" and kv in NO_RATIO_KV_METHODS and ratio is not None:
            raise ConfigError(f"{format_option('ratio')} needs a compactor with a ratio, not {format_option('kv', kv)}")
        args = EngineArgs(
            model=model[0].name if isinstance(model, tuple) else str(model),
            backend=model[0].backend if isinstance(model, tuple) else backend,
            backend_options={} if isinstance(model, tuple) else backend_options or {},
            device=device,
            dtype=dtype,
            quantize=quantize,
            compile=compile,
            speculation=speculation,
            kv=kv,
            compactor=compactor,
            ratio=DEFAULT_RATIO if ratio is None else ratio,
            window=_parse_optional(parse_token_count, window),
            max_context=_parse_optional(parse_token_count, max_context),
            squeeze=squeeze,
            compaction_interval=_parse_optional(parse_token_count, compaction_interval),
            int8=int8,
            uniform=uniform,
            kv_memory=_parse_optional(parse_bytes, kv_memory),
            host_memory=_parse_optional(parse_bytes, host_memory),
            host_file=host_file,
            fetch_threshold=fetch_threshold,
            sketch_bits=sketch_bits,
            sparse_prefill=sparse_prefill,
            prefix_cache=prefix_cache,
            disk_cache=_parse_optional(parse_bytes, disk_cache or None),
        )
        self._create_engine(args, model if isinstance(model, tuple) else None, compactor_class)

    @classmethod
    def from_args(cls, args: EngineArgs, loaded_model: tuple[ModelInfo, ChatTokenizer] | None = None) -> Self:
        """Create an `LLM` from parsed options. `loaded_model` is a result of `load_model` to share."""
        llm = cls.__new__(cls)
        llm._create_engine(args, loaded_model)
        return llm

    @overload
    def chat(self, messages: Conversation, *, stream: Literal[False] = False, **options: Any) -> Completion: ...

    @overload
    def chat(self, messages: Conversation, *, stream: Literal[True], **options: Any) -> CompletionStream: ...

    def chat(self, messages: Conversation, *, stream: bool = False, **options: Any) -> Completion | CompletionStream:
        """Return the assistant's reply to one user message, or to a list of OpenAI-style messages.

        `options` are parameters of a Chat Completions request. With `stream`, the reply is returned in chunks.
        """
        chunks = self.stream_request(build_chat_request([messages], options))
        return chunks if stream else join_chunks(chunks)[0]

    @overload
    def chat_batch(
        self, conversations: Iterable[Conversation], *, stream: Literal[False] = False, **options: Any
    ) -> list[Completion]: ...

    @overload
    def chat_batch(
        self, conversations: Iterable[Conversation], *, stream: Literal[True], **options: Any
    ) -> CompletionStream: ...

    def chat_batch(
        self, conversations: Iterable[Conversation], *, stream: bool = False, **options: Any
    ) -> list[Completion] | CompletionStream:
        """Return the reply to each of `conversations`, which run in one batch."""
        chunks = self.stream_request(build_chat_request(conversations, options))
        return chunks if stream else join_chunks(chunks)

    @overload
    def generate(self, text: str, *, stream: Literal[False] = False, **options: Any) -> Completion: ...

    @overload
    def generate(self, text: list[str], *, stream: Literal[False] = False, **options: Any) -> list[Completion]: ...

    @overload
    def generate(self, text: str | list[str], *, stream: Literal[True], **options: Any) -> CompletionStream: ...

    def generate(
        self, text: str | list[str], *, stream: bool = False, **options: Any
    ) -> Completion | list[Completion] | CompletionStream:
        """Return the continuation of `text`, with no chat template. A list of texts runs in one batch."""
        prompts = list(text) if isinstance(text, list | tuple) else [text]
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError(f"text must be a string or a list of strings, not {reprlib.repr(text)}")
        chunks = self.stream_request(build_request(prompts, options))
        if stream:
            return chunks
        completions = join_chunks(chunks)
        return completions[0] if isinstance(text, str) else completions

    def read(self, text: str, headroom: int = DEFAULT_HEADROOM) -> "Context":
        """Prefill and compact `text` once, before any question is known. `headroom` tokens may follow it."""
        return Context(self, text, headroom)

    def run_requests(self, requests: Iterable[Request]) -> list[Completion]:
        """Run requests that were added to `engine`, and decode their outputs."""
        completions = list(map(self._decode_request, self.engine.run_until_finished(requests)))
        self.engine.block_store.flush()
        return completions

    def stream_request(self, request: GenerationRequest, context: Request | None = None) -> CompletionStream:
        """Validate `request` as the server does, and return its chunks. Iterating over them steps the engine."""
        return iter_chunks(self.engine, self._client.create_output_processors(request, context))

    @cached_property
    def _client(self) -> "LocalClient":
        # The import is deferred, so that evaluations run without llguidance.
        from kvcompact.serving.local_client import LocalClient

        return LocalClient(self.engine, self.template)

    def _create_engine(
        self,
        args: EngineArgs,
        loaded_model: tuple[ModelInfo, ChatTokenizer] | None,
        compactor_class: type[Compactor] | None = None,
    ) -> None:
        self.kv = args.kv
        self.model, self.template = loaded_model or load_model(args)
        self.engine = create_engine(args, self.model, self.template, compactor_class)

    def _decode_request(self, request: Request) -> Completion:
        token_ids = request.output_token_ids
        return Completion(
            text=self.template.decode(token_ids[:-1] if request.finish_reason == "stop" else token_ids),
            tokens=token_ids,
            logprobs=request.logprobs,
            finish_reason=str(request.finish_reason),
            prompt_tokens=request.num_prompt_tokens,
            cached_tokens=request.num_cached_tokens,
        )


class CachedPrompt:
    """A prompt that is pinned in the KV cache until `close` is called or the object is garbage-collected."""

    def __init__(self, llm: LLM, prompt: Prompt, num_reserved_tokens: int) -> None:
        self._llm = llm
        engine = llm.engine
        self.tokens = len(prompt.token_ids)
        engine.reset_peak_pages()
        initial_pages = engine.get_stats().num_used_pages
        start_time = engine.get_synchronized_time()
        initial_compaction_seconds = engine.compaction_seconds
        (self._request,) = engine.run_until_finished([engine.add_context(prompt, self.tokens + num_reserved_tokens)])
        self.compact_seconds = engine.compaction_seconds - initial_compaction_seconds
        self.prefill_seconds = engine.get_synchronized_time() - start_time - self.compact_seconds
        self.kv_slots = engine.count_slots(self._request)
        self.kv_bytes = self._request.kv_bytes
        self.host_bytes = self._request.host_bytes
        self.peak_kv_bytes = (engine.get_stats().peak_used_pages - initial_pages) * engine.page_bytes
        # The garbage collector may run during a step, so the abort is deferred to the next one.
        weakref.finalize(self, engine.pending_aborts.append, self._request)

    def add_continuation(self, token_ids: list[int], params: SamplingParams, num_prompt_logprobs: int = 0) -> Request:
        """Queue a request for `LLM.run_requests`. The last `num_prompt_logprobs` of `token_ids` are scored."""
        return self._llm.engine.add_continuation(self._request, token_ids, params, num_prompt_logprobs)

    def count_compacted_slots(self) -> int:
        compacted_counts = self._llm.engine.get_compacted_counts(self._request)
        return int(compacted_counts[1].sum()) if compacted_counts else 0

    def close(self) -> None:
        self._llm.engine.abort_request(self._request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Context(CachedPrompt):
    """Text at the start of a user message, pinned in the KV cache."""

    def __init__(self, llm: LLM, text: str, num_reserved_tokens: int) -> None:
        super().__init__(llm, llm.template.encode_context(text), num_reserved_tokens)
        self._text = text

    @overload
    def ask(
        self, question: str, answer_prefix: str = "", *, stream: Literal[False] = False, **options: Any
    ) -> Completion: ...

    @overload
    def ask(
        self, question: str, answer_prefix: str = "", *, stream: Literal[True], **options: Any
    ) -> CompletionStream: ...

    def ask(
        self, question: str, answer_prefix: str = "", *, stream: bool = False, **options: Any
    ) -> Completion | CompletionStream:
        """Answer `question`, which directly follows the text in one user message. The context is left unchanged."""
        token_ids = self._llm.template.encode_question(self._text, question, answer_prefix)
        chunks = self._llm.stream_request(build_request([token_ids], options), self._request)
        return self._keep_open_during(chunks) if stream else join_chunks(chunks)[0]

    def _keep_open_during(self, chunks: CompletionStream) -> CompletionStream:
        """The generator's reference to `self` prevents the garbage collector from closing the context."""
        yield from chunks


def _parse_optional(parse: Callable[[str | int], int], value: str | int | None) -> int | None:
    return None if value is None else parse(value)
