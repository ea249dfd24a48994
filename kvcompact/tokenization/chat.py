"""Encodes chat messages, finds the prefix that is never compacted, and escapes control tokens in untrusted text."""

import copy
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from transformers import AddedToken, AutoTokenizer

from kvcompact.errors import CapacityError, InputError, ModelError, format_option, translate_load_errors
from kvcompact.messages import SYSTEM_ROLES
from kvcompact.tokenization.prompt import Prompt
from kvcompact.tokenization.template_adapter import AdaptedConversation, TemplateAdapter, ToolMode

Message = Mapping[str, Any]
SpanFinder = Callable[[str], Sequence[tuple[int, int]]]

# A template variable that holds the `datetime` to print instead of the current one.
DATE_VARIABLE = "conversation_date"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# These are Unicode noncharacters, which are reserved for a program's internal use.
_ESCAPE = "\ufdd0"
_PLACEHOLDER = "\ufdd1"
_DEFAULT_VARIABLES = {"enable_thinking": False}
# Long text is counted in chunks, because the tokenizer takes about 400 bytes of memory per token.
_CHUNK_CHARACTERS = 2**16
# A shorter prompt is tokenized without a prior length check.
_UNCHECKED_CHARACTERS = 2**17
# A shorter prompt is counted in full even if it exceeds the context limit.
_ALWAYS_COUNTED_CHARACTERS = 2**20
_WORD_END = re.compile(r"(?<=[^\W_])[ \n]")
# An added token of this form marks structure, unlike added words and runs of white space.
_MARKER = re.compile(r"<.+>|\[.+\]")
# Some vocabularies add these tokens for ordinary web text.
_HTML_TAG = re.compile(r"</?(table|caption|t(head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[bius]|su[bp]|code)>")


class ChatTokenizer:
    """A transformers tokenizer and its chat template. All methods are thread-safe."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._text_by_token_id: dict[int, str] = {}
        self._token_ids_by_literal: dict[str, list[int]] = {}
        added_tokens = tokenizer.added_tokens_decoder.values()
        special_tokens = [token.content for token in added_tokens if token.special]
        template = str(tokenizer.chat_template)
        self._markers = [
            token.content
            for token in added_tokens
            if not token.special
            and _MARKER.fullmatch(token.content)
            and (token.content in template or not _HTML_TAG.fullmatch(token.content))
        ]
        self._special_pattern = _compile_alternatives(special_tokens)
        self._control_pattern = _compile_alternatives(special_tokens + self._markers)
        # A template that prints a Python repr or ASCII JSON writes _ESCAPE as a \u sequence.
        self._escaped_pattern = re.compile(rf"(?:{_ESCAPE}|\\u{ord(_ESCAPE):x})({self._control_pattern.pattern})")
        self._template_adapter = TemplateAdapter(self._render_template)
        padded_content = f" {_PLACEHOLDER} "
        self._strips_content = padded_content not in self._render_template(
            [{"role": "user", "content": padded_content}]
        )
        user_turn = self._render_template([{"role": "user", "content": _PLACEHOLDER}])
        self._template_prefix, self._template_suffix = user_turn.split(_PLACEHOLDER)

    @classmethod
    def load(cls, name: str) -> Self:
        """Load the tokenizer of `name`, which is a hub name, a directory or a GGUF file."""
        path = Path(name)
        with translate_load_errors(f"the tokenizer of {name}"):
            source, options = (str(path.parent), {"gguf_file": path.name}) if path.is_file() else (name, {})
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ModelError(f"cannot load the tokenizer of {name}: its vocabulary files are missing")
        return cls(tokenizer)

    def encode_messages(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
        tool_mode: ToolMode = "auto",
    ) -> Prompt:
        """Return the prompt for the assistant's next turn. The leading system and developer messages are its prefix.

        `variables`, such as `tools`, are passed to the template. With the variable `continue_final_message`, the prompt
        ends inside the last message. Text far beyond `limit` tokens raises CapacityError before it is fully tokenized.
        """
        conversation = self._adapt_conversation(messages, variables, tool_mode)
        text = self._render_conversation(conversation)
        token_ids = self._encode_escaped(self.check_length(text, limit))
        if conversation.prefix_text is None:
            return Prompt(token_ids, len(token_ids))
        return Prompt(token_ids, get_common_prefix_length(token_ids, self._encode_escaped(conversation.prefix_text)))

    def count_tokens(
        self, messages: Sequence[Message], variables: Mapping[str, Any], limit: int | None, tool_mode: ToolMode
    ) -> int:
        """Return the length of the prompt of `encode_messages`, in bounded memory.

        Text of more than _ALWAYS_COUNTED_CHARACTERS characters that exceeds `limit` tokens raises CapacityError.
        """
        conversation = self._adapt_conversation(messages, variables, tool_mode)
        text = self._render_conversation(conversation)
        return self._count_in_chunks(text, limit if len(text) > _ALWAYS_COUNTED_CHARACTERS else None)

    def count_text_tokens(self, text: str) -> int:
        """Return the length of `encode_text(text)`, in bounded memory."""
        return self._count_in_chunks(self._escape_control_tokens(text), None)

    def check_length(self, text: str, limit: int | None) -> str:
        """Return `text`. If it is long, raise CapacityError as soon as its first chunks exceed `limit` tokens."""
        if limit and len(text) > _UNCHECKED_CHARACTERS:
            self._count_in_chunks(text, limit)
        return text

    def encode_raw(self, text: str, limit: int | None = None) -> Prompt:
        """Encode `text` without the chat template. Control tokens in `text` are not escaped."""
        return Prompt(self.tokenizer.encode(self.check_length(text, limit), verbose=False), 0)

    def encode_context(self, context: str) -> Prompt:
        """Encode `context` as the start of a user message, which `encode_question` completes.

        Trailing white space is left to the question, because it is tokenized together with the text that follows it.
        """
        content = context.strip() if self._strips_content else context.rstrip()
        token_ids = self._encode_escaped(self._template_prefix + self._escape_control_tokens(content))
        return Prompt(token_ids, get_common_prefix_length(token_ids, self._encode_escaped(self._template_prefix)))

    def encode_question(self, context: str, question: str, answer_prefix: str = "") -> list[int]:
        """Return the token ids that follow `encode_context(context)`, through the end of `answer_prefix`."""
        encoded_context = context.rstrip()
        remainder = context[len(encoded_context) :] + question
        if self._strips_content:
            remainder = remainder.rstrip() if encoded_context else remainder.strip()
        preceding_text = self._escape_control_tokens(encoded_context[-64:]) or self._template_prefix
        suffix = self._template_suffix + self._escape_special_tokens(answer_prefix)
        return self._encode_continuation(preceding_text, self._escape_control_tokens(remainder) + suffix)

    def encode_answer(self, answer_prefix: str, text: str) -> list[int]:
        """Encode `text` as the continuation of an assistant's turn that starts with `answer_prefix`."""
        preceding_text = self._template_suffix + self._escape_special_tokens(answer_prefix)
        return self._encode_continuation(preceding_text, self._escape_special_tokens(text))

    @cached_property
    def turn_separators(self) -> tuple[list[int], list[int]]:
        """The token ids between a user's turn and the assistant's, and those between the assistant's and a user's."""
        turns = [{"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant", "user")]
        _, user_to_assistant, assistant_to_user, _ = self._render_template(turns).split(_PLACEHOLDER)
        return self._encode_escaped(user_to_assistant), self._encode_escaped(assistant_to_user)

    def encode_text(self, text: str) -> list[int]:
        """Encode `text` without the chat template. Control tokens in `text` are encoded as ordinary text."""
        return self._encode_escaped(self._escape_control_tokens(text))

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def get_token_mask(
        self, find_spans: SpanFinder, preceding_ids: Sequence[int], token_ids: Sequence[int]
    ) -> list[bool]:
        """Return which of `token_ids` overlap a character span that `find_spans` finds in the decoded text.

        The text includes `preceding_ids`, so a span may start before `token_ids`.
        """
        token_texts = [self._decode_token(token_id) for token_id in (*preceding_ids, *token_ids)]
        end_offsets = list(accumulate(map(len, token_texts)))
        mask = [False] * len(token_texts)
        for start, end in find_spans("".join(token_texts)):
            first_index = bisect_right(end_offsets, start)
            last_index = bisect_left(end_offsets, end)
            mask[first_index : last_index + 1] = [True] * (last_index + 1 - first_index)
        return mask[len(preceding_ids) :]

    def _decode_token(self, token_id: int) -> str:
        """Decode `token_id` after a dummy word, because SentencePiece drops the leading space of the first token."""
        if token_id not in self._text_by_token_id:
            dummy_ids = self._encode_escaped("a")
            text = self.tokenizer.decode([*dummy_ids, token_id])
            self._text_by_token_id[token_id] = text.removeprefix(self.tokenizer.decode(dummy_ids))
        return self._text_by_token_id[token_id]

    def _encode_continuation(self, preceding_text: str, text: str) -> list[int]:
        """Encode `text` after `preceding_text`, because SentencePiece prepends a space to the start of its input."""
        preceding_ids = self._encode_escaped(preceding_text)
        token_ids = self._encode_escaped(preceding_text + text)
        if token_ids[: len(preceding_ids)] == preceding_ids:
            return token_ids[len(preceding_ids) :]
        return self._encode_escaped(text)

    def _render_conversation(self, conversation: AdaptedConversation) -> str:
        messages = conversation.messages
        is_continued = conversation.variables.get("continue_final_message")
        if is_continued:  # The placeholder also keeps the template from stripping trailing white space.
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _PLACEHOLDER}]
        text = self._render_template(self._template_adapter.adapt_reasoning(messages), conversation.variables)
        return text.partition(_PLACEHOLDER)[0] if is_continued else text

    def _render_template(self, messages: Sequence[Message], variables: Mapping[str, Any] = _DEFAULT_VARIABLES) -> str:
        if not self.tokenizer.chat_template:
            return (self.tokenizer.bos_token or "") + "\n\n".join(message["content"] for message in messages)
        options = dict(variables)
        options["add_generation_prompt"] = not options.pop("continue_final_message", False)
        try:
            if isinstance(date := options.pop(DATE_VARIABLE, None), datetime):
                # transformers passes only plain data to a template, so the calls of its clock become lookups.
                source = self.tokenizer.get_chat_template(tools=options.get("tools"))
                options["chat_template"] = _DATE_CALL.sub(r'formatted_dates["\2"]', source)
                options["formatted_dates"] = {code: date.strftime(code) for _, code in _DATE_CALL.findall(source)}
            return str(self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except Exception as error:  # A Jinja template can raise any exception on unexpected messages.
            raise InputError(f"the model's chat template refuses these messages: {error}") from None

    def _adapt_conversation(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None, tool_mode: ToolMode
    ) -> AdaptedConversation:
        if not messages or not all(
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str)
            for message in messages
        ):
            raise InputError('messages must be a non-empty list of {"role": ..., "content": ...} with string values')
        variables = _DEFAULT_VARIABLES if variables is None else variables
        try:
            escaped_messages = [self._escape_message(message) for message in messages]
            escaped_variables = _map_strings(self._escape_control_tokens, variables)
            return self._template_adapter.adapt_conversation(escaped_messages, escaped_variables, tool_mode)
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"tools and tool_calls must have OpenAI's format: {error!r}") from None

    def _count_in_chunks(self, text: str, limit: int | None) -> int:
        num_tokens = 0
        num_characters = 0
        for chunk in _split_chunks(text):
            num_tokens += len(self._encode_escaped(chunk))
            num_characters += len(chunk)
            if limit and num_tokens > 1.01 * limit:
                estimate = round(num_tokens * len(text) / num_characters, -3)
                raise CapacityError(
                    f"the prompt has about {estimate:,.0f} tokens, beyond the limit of {limit:,}: compact with "
                    f"{format_option('memory', 'append')}, or with {format_option('kv', 'still')} and a larger "
                    f"{format_option('max_context')}",
                    (max(int(estimate), num_tokens), limit),
                )
        return num_tokens

    def _escape_message(self, message: Message) -> Any:
        """Markers such as `<think>` stay unescaped in an assistant's text, and in a system message's."""
        if message["role"] not in ("assistant", *SYSTEM_ROLES):
            return _map_strings(self._escape_control_tokens, message)
        other_fields = {key: value for key, value in message.items() if key != "content"}
        content = self._escape_special_tokens(message["content"])
        return _map_strings(self._escape_control_tokens, other_fields) | {"content": content}

    def _escape_control_tokens(self, text: str) -> str:
        """Escape the special tokens and the markers in `text`, so that `_encode_escaped` encodes them as text."""
        return _escape_matches(self._control_pattern, text)

    def _escape_special_tokens(self, text: str) -> str:
        return _escape_matches(self._special_pattern, text)

    def _encode_escaped(self, text: str) -> list[int]:
        token_ids: list[int] = []
        for index, part in enumerate(self._escaped_pattern.split(text)):
            if index % 2:
                token_ids += self._encode_literal(part)
            elif part:
                token_ids += self.tokenizer.encode(
                    part, add_special_tokens=False, split_special_tokens=False, verbose=False
                )
        return token_ids

    def _encode_literal(self, literal: str) -> list[int]:
        if literal not in self._token_ids_by_literal:
            self._token_ids_by_literal[literal] = self._literal_tokenizer.encode(
                literal, add_special_tokens=False, split_special_tokens=True
            )
        return self._token_ids_by_literal[literal]

    @cached_property
    def _literal_tokenizer(self) -> Any:
        """A copy of the tokenizer in which the markers are special tokens.

        It is a copy because `split_special_tokens` changes the state of a tokenizer for all threads.
        """
        tokenizer = copy.deepcopy(self.tokenizer)
        markers = [AddedToken(marker, special=True, normalized=False) for marker in self._markers]
        tokenizer.add_tokens(markers, special_tokens=True)
        return tokenizer


def get_common_prefix_length(first_ids: list[int], second_ids: list[int]) -> int:
    length = min(len(first_ids), len(second_ids))
    return next((index for index in range(length) if first_ids[index] != second_ids[index]), length)


def _compile_alternatives(literals: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(literals, key=len, reverse=True))) or "(?!)")


def _escape_matches(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(_ESCAPE + r"\g<0>", text.replace(_ESCAPE, "\ufffd").replace(_PLACEHOLDER, "\ufffd"))


def _map_strings(transform: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, Mapping):
        return {_map_strings(transform, key): _map_strings(transform, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(transform, item) for item in value]
    return value


def _split_chunks(text: str) -> Iterator[str]:
    """Split `text` at word boundaries where possible, because pre-tokenizers split there too."""
    start = 0
    while start < len(text):
        end = start + _CHUNK_CHARACTERS
        if match := _WORD_END.search(text, end, end + _CHUNK_CHARACTERS):
            end = match.start()
        yield text[start:end]
        start = end
