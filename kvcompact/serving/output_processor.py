"""Converts the sampled tokens of one engine request to the deltas of one choice."""

from collections import deque
from collections.abc import Set

from llguidance import LLTokenizer

from kvcompact.core.request import Request
from kvcompact.core.sampling import SampledToken
from kvcompact.serving.detokenizer import Detokenizer, compute_prompt_offsets
from kvcompact.serving.output_parser import OutputParser
from kvcompact.serving.protocol import ChatInput, ChoiceDelta, FinishInfo, GenerationRequest, TokenLogprob
from kvcompact.serving.stop_strings import StopStringFilter


class OutputProcessor:
    def __init__(
        self,
        choice_index: int,
        engine_request: Request,
        request: GenerationRequest,
        tokenizer: LLTokenizer,
        skipped_token_ids: Set[int],
        parser: OutputParser,
    ) -> None:
        """The tokens in `skipped_token_ids` add no text to the output."""
        self.engine_request = engine_request
        self._choice_index = choice_index
        self._prompt = request.prompts[choice_index // request.n]
        self._tokenizer = tokenizer
        self._skipped_token_ids = skipped_token_ids
        self._parser = parser
        self._detokenizer = Detokenizer()
        self._stop_filter = StopStringFilter(request.stop)
        self._returns_logprobs = request.logprobs
        self._stops_at_tool_call = isinstance(self._prompt, ChatInput) and not self._prompt.parallel_tool_calls
        self._is_echo_pending = request.echo
        self._num_pending_prompt_logprobs = engine_request.num_prompt_logprobs
        self._prompt_offsets: deque[int] = deque()
        self._num_output_tokens = 0
        self._has_tool_call = False
        self._has_final_tool_call = False

    @property
    def is_stopped(self) -> bool:
        """Whether a stop string or a tool call has ended the choice. Later tokens are ignored."""
        return bool(self._stop_filter.matched_string) or self._has_final_tool_call

    def process_tokens(self, sampled_tokens: list[SampledToken], is_final: bool) -> ChoiceDelta:
        """Return the output for new `sampled_tokens`. With prompt logprobs, the first ones are prompt tokens."""
        delta = self._echo_prompt() if self._is_echo_pending else ChoiceDelta(self._choice_index)
        for sampled_token in sampled_tokens:
            if self._num_pending_prompt_logprobs:
                self._num_pending_prompt_logprobs -= 1
                delta.logprobs.append(self._build_logprob(sampled_token, self._prompt_offsets.popleft()))
            elif not self.is_stopped:
                self._process_output_token(sampled_token, delta)
        if is_final:
            if not self.is_stopped:
                self._parse_text(self._detokenizer.flush(), delta, is_final=True)
            delta.text += self._stop_filter.flush_text()
            delta.finish = self._build_finish_info()
        return delta

    def _echo_prompt(self) -> ChoiceDelta:
        self._is_echo_pending = False
        prompt_token_ids = self.engine_request.token_ids[: self.engine_request.num_prompt_tokens]
        token_bytes = [self._get_token_bytes(token_id) for token_id in prompt_token_ids]
        text = self._prompt if isinstance(self._prompt, str) else b"".join(token_bytes).decode(errors="replace")
        self._detokenizer.text_length = len(text)
        if not self._returns_logprobs:
            return ChoiceDelta(self._choice_index, text)
        self._prompt_offsets.extend(compute_prompt_offsets(token_bytes, text)[1:])
        return ChoiceDelta(self._choice_index, text, logprobs=[TokenLogprob(token_bytes[0], None, text_offset=0)])

    def _process_output_token(self, sampled_token: SampledToken, delta: ChoiceDelta) -> None:
        self._num_output_tokens += 1
        token_id = sampled_token.token_id
        is_stop_token = token_id in self.engine_request.stop_token_ids
        is_visible = not is_stop_token and token_id not in self._skipped_token_ids
        text_offset, text = self._detokenizer.decode_token(self._get_token_bytes(token_id) if is_visible else b"")
        # A completion lists every generated token, as in vLLM: lm-evaluation-harness discards the last entry unread.
        # A chat completion lists only the tokens of its message, as in OpenAI's API.
        if self._returns_logprobs and not (is_stop_token and isinstance(self._prompt, ChatInput)):
            delta.logprobs.append(self._build_logprob(sampled_token, text_offset))
        if is_visible:
            self._parse_text(text, delta)

    def _parse_text(self, text: str, delta: ChoiceDelta, is_final: bool = False) -> None:
        """Stop strings apply to the reply's text, and not to its reasoning or its tool calls."""
        for output in self._parser.parse_text(text, is_final):
            if output.tool_calls:
                if self._stops_at_tool_call and self._has_tool_call:
                    self._has_final_tool_call = True
                    return
                self._has_tool_call = True
                delta.text += self._stop_filter.flush_text()
            elif output.text and self._num_output_tokens >= self.engine_request.sampling_params.min_tokens:
                output.text = self._stop_filter.filter_text(output.text)
            delta.extend(output)
            if self.is_stopped:
                return
        self._has_final_tool_call = self._stops_at_tool_call and self._parser.num_complete_calls > 0

    def _build_logprob(self, sampled_token: SampledToken, text_offset: int) -> TokenLogprob:
        alternatives = [(self._get_token_bytes(token_id), logprob) for token_id, logprob in sampled_token.top_logprobs]
        token_bytes = self._get_token_bytes(sampled_token.token_id)
        return TokenLogprob(token_bytes, sampled_token.logprob, alternatives, text_offset)

    def _get_token_bytes(self, token_id: int) -> bytes:
        return self._tokenizer.decode_bytes([token_id])

    def _build_finish_info(self) -> FinishInfo:
        request = self.engine_request
        if request.finish_reason == "length" and not self.is_stopped:
            reason = "length"
        else:
            reason = "tool_calls" if self._parser.num_complete_calls else "stop"
        compacted_spans = request.schedule.iter_ready_spans(request.num_prompt_tokens + self._num_output_tokens - 2)
        return FinishInfo(
            reason,
            prompt_tokens=request.num_prompt_tokens,
            cached_tokens=request.num_cached_tokens,
            completion_tokens=self._num_output_tokens,
            kv_compacted_tokens=sum(span.end - span.start for span in compacted_spans),
            kv_bytes=request.kv_bytes,
            host_bytes=request.host_bytes,
            stop_string=self._stop_filter.matched_string,
        )
