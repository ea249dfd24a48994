"""Runs the choices of a request on the calling thread, which steps the engine itself."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from kvcompact.core.sampling import SampledToken
from kvcompact.engine.base import BaseEngine
from kvcompact.errors import KvcompactError
from kvcompact.messages import Json, Message, ToolCall

if TYPE_CHECKING:  # This module loads without llguidance, which evaluations do not need.
    from kvcompact.serving.output_processor import OutputProcessor


@dataclass(frozen=True)
class Completion:
    """A reply, or in a stream the part of a reply that follows the previous chunk."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: str | None  # "stop", "length" or "tool_calls". In a stream, only a reply's last chunk has one.
    prompt_tokens: int
    cached_tokens: int  # Prompt tokens that the prefix cache supplied.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    index: int = 0  # The position of the prompt in its batch.

    @property
    def message(self) -> Json:
        """The reply as an assistant message, to append to the conversation."""
        return Message(
            "assistant", self.text, tool_calls=tuple(self.tool_calls), reasoning=self.reasoning
        ).openai_record


type CompletionStream = Generator[Completion, None, None]


def iter_chunks(engine: BaseEngine, processors: Sequence["OutputProcessor"]) -> CompletionStream:
    """Submit the requests of `processors`, and yield a chunk per token and a final one. The caller may also step."""
    num_processed_tokens: dict[OutputProcessor, int] = {}  # Has only the unfinished choices.
    try:
        for processor in processors:
            engine.add_request(processor.engine_request)
            num_processed_tokens[processor] = 0
        while num_processed_tokens:
            engine.step()
            for processor in list(num_processed_tokens):
                request = processor.engine_request
                while not processor.is_stopped and num_processed_tokens[processor] < len(request.sampled_tokens):
                    new_tokens = [request.sampled_tokens[num_processed_tokens[processor]]]
                    num_processed_tokens[processor] += 1
                    yield _create_chunk(processor, new_tokens, is_final=False)
                if processor.is_stopped:
                    engine.abort_request(request)
                elif request.error or request.finish_reason == "cancelled":
                    raise request.error or KvcompactError("the request was aborted by an interrupt or Context.close()")
                if request.finish_reason:
                    del num_processed_tokens[processor]
                    if not num_processed_tokens:
                        engine.block_store.flush()
                    yield _create_chunk(processor, [], is_final=True)
    except GeneratorExit:
        # The garbage collector may close a generator during a step, so the aborts are deferred to the next step.
        engine.pending_aborts.extend(processor.engine_request for processor in num_processed_tokens)
        raise
    except BaseException:
        for processor in num_processed_tokens:
            engine.abort_request(processor.engine_request)
        raise


def join_chunks(chunks: CompletionStream) -> list[Completion]:
    """Return the complete replies of a stream, in the order of their prompts."""
    chunks_by_index: dict[int, list[Completion]] = defaultdict(list)
    for chunk in chunks:
        chunks_by_index[chunk.index].append(chunk)
    return [
        replace(
            reply_chunks[-1],
            text="".join(chunk.text for chunk in reply_chunks),
            reasoning="".join(chunk.reasoning for chunk in reply_chunks),
            tokens=[token_id for chunk in reply_chunks for token_id in chunk.tokens],
            logprobs=[logprob for chunk in reply_chunks for logprob in chunk.logprobs],
            tool_calls=[tool_call for chunk in reply_chunks for tool_call in chunk.tool_calls],
        )
        for _, reply_chunks in sorted(chunks_by_index.items())
    ]


def _create_chunk(processor: "OutputProcessor", sampled_tokens: list[SampledToken], is_final: bool) -> Completion:
    delta = processor.process_tokens(sampled_tokens, is_final)
    return Completion(
        text=delta.text,
        tokens=[sampled_token.token_id for sampled_token in sampled_tokens],
        logprobs=[sampled_token.logprob for sampled_token in sampled_tokens],
        finish_reason=delta.finish.reason if delta.finish else None,
        prompt_tokens=processor.engine_request.num_prompt_tokens,
        cached_tokens=processor.engine_request.num_cached_tokens,
        reasoning=delta.reasoning,
        tool_calls=delta.tool_calls,
        index=delta.choice_index,
    )
