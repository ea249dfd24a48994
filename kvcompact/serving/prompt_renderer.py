"""Renders a `ChatInput` with the model's chat template."""

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from kvcompact.errors import OptionError
from kvcompact.messages import Json, Message, read_messages
from kvcompact.serving.protocol import ChatInput, Tool
from kvcompact.serving.response_format import HERMES_FORMAT, ResponseFormat
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.tokenization.prompt import Prompt
from kvcompact.tokenization.template_adapter import ToolMode

# As `chat_template_kwargs`, these names would replace the template or the messages instead of setting a variable.
_RESERVED_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "messages",
    "conversations",
}


class PromptRenderer:
    """In each method, `schema` is the request's response schema, and a prompt of over `limit` tokens is an error."""

    def __init__(self, chat_tokenizer: ChatTokenizer) -> None:
        self._chat_tokenizer = chat_tokenizer
        self.response_format = ResponseFormat(chat_tokenizer.tokenizer)

    def supports_tools(self, is_constrained: bool) -> bool:
        """Return whether the model's native tool call format can be used. If not, the prompt text defines the tools."""
        if self.response_format.tool_call_format:
            return True
        checkpoint_template = self.response_format.checkpoint_template
        return bool(checkpoint_template and not is_constrained and "tool_calls" in checkpoint_template["fields"])

    def supports_reasoning_effort(self) -> bool:
        return self.response_format.uses_identifier("reasoning_effort")

    def render_prompt(self, chat_input: ChatInput, schema: Json | None, limit: int | None = None) -> Prompt:
        messages, variables = self._build_template_inputs(chat_input, limit)
        tool_mode = self._select_tool_mode(chat_input, schema)
        return self._chat_tokenizer.encode_messages(messages, variables, limit, tool_mode)

    def count_tokens(self, chat_input: ChatInput, schema: Json | None = None, limit: int | None = None) -> int:
        messages, variables = self._build_template_inputs(chat_input, limit)
        return self._chat_tokenizer.count_tokens(messages, variables, limit, self._select_tool_mode(chat_input, schema))

    def count_prompt(self, messages: Sequence[Json], tools: Sequence[Json]) -> int:
        parsed_tools = [Tool.from_openai(record, f"tools[{index}]") for index, record in enumerate(tools)]
        return self.count_tokens(ChatInput(messages, parsed_tools))

    def count_text(self, text: str) -> int:
        return self._chat_tokenizer.count_text_tokens(text)

    def check_length(self, text: str, limit: int | None) -> None:
        self._chat_tokenizer.check_length(text, limit)

    def _build_template_inputs(self, chat_input: ChatInput, limit: int | None) -> tuple[list[Json], Json]:
        """Return the messages and the variables to pass to the chat template."""
        variables = dict(chat_input.chat_template_kwargs)
        for name in variables:
            if name in _RESERVED_VARIABLES or name.endswith("_token"):
                raise OptionError("chat_template_kwargs", f"may not set {name}")
        variables |= self._build_reasoning_variables(chat_input)
        if chat_input.tools:
            variables["tools"] = [tool.openai_definition for tool in chat_input.tools]
        messages = read_messages(chat_input.messages)
        if chat_input.prefill:
            messages.append(chat_input.prefill)
            variables["continue_final_message"] = True
        # Decoded arguments take many times the memory of their JSON, so their length is checked first.
        self.check_length(" ".join(call.arguments for message in messages for call in message.tool_calls), limit)
        return [self._convert_message(message) for message in messages], variables

    def _build_reasoning_variables(self, chat_input: ChatInput) -> Json:
        effort = chat_input.reasoning_effort
        if effort is None:
            return {"enable_thinking": False} if chat_input.prefers_no_reasoning else {}
        if effort != "none" and self.supports_reasoning_effort():
            return {"reasoning_effort": effort}
        return {"enable_thinking": effort != "none"}

    def _convert_message(self, message: Message) -> Json:
        record = message.openai_record
        if message.role == "developer" and not self.response_format.uses_identifier("developer"):
            record["role"] = "system"
        for tool_call in record.get("tool_calls", ()):
            tool_call["function"]["arguments"] = _decode_arguments(tool_call["function"]["arguments"])
        return record

    def _select_tool_mode(self, chat_input: ChatInput, schema: Json | None) -> ToolMode:
        """Tool definitions in the prompt text request `HERMES_FORMAT`, so the output parser must expect that format."""
        if not self.supports_tools(chat_input.is_constrained(schema)):
            return "text"
        return "auto" if self.response_format.tool_call_format is HERMES_FORMAT else "template"


def _decode_arguments(arguments: str) -> Json:
    """Chat templates expect `arguments` as an object, so the invalid JSON of an earlier reply is wrapped in one."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments or "{}"), dict):
            json.dumps(value, ensure_ascii=False).encode()  # This raises if a JSON escape produced a lone surrogate.
            return value
    return {"invalid_arguments": arguments}
