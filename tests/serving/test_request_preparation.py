"""How the local and remote clients prepare a request."""

from unittest.mock import Mock

from kvcompact import LLM
from kvcompact.messages import Message
from kvcompact.serving import grammar
from kvcompact.serving.local_client import LocalClient
from kvcompact.serving.protocol import ChatInput, GenerationRequest
from kvcompact.serving.upstream_format import UpstreamResponseReader, build_upstream_request
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny
from tests.support.conversations import make_assistant_message, make_user_message


def test_upstream_request_has_one_leading_system_message():
    parts = [{"type": "text", "text": "B"}]
    messages = [
        {"role": "developer", "content": "A"},
        {"role": "system", "content": parts},
        make_user_message("C"),
        make_assistant_message("D"),
        {"role": "system", "content": "E"},
        make_user_message("F"),
    ]
    _, body = build_upstream_request(GenerationRequest([ChatInput(messages)]))
    assert body["messages"] == [
        {"role": "system", "content": "A\n\nB"},
        make_user_message("C"),
        make_assistant_message("D"),
        make_user_message("system: E\n\nF"),
    ]


def test_schema_is_compiled_once_for_all_prompts_and_choices(model, monkeypatch):
    matcher_class = Mock(wraps=grammar.LLMatcher)
    monkeypatch.setattr(grammar, "LLMatcher", matcher_class)
    llm = LLM((model, ChatTokenizer(tiny.build_tokenizer())), kv_memory="8MiB")
    schema = {"enum": ["north", "south"]}
    request = GenerationRequest(["A", "A longer prompt"], 8, {"seed": 0, "max_tokens": 20}, schema=schema)
    engine_requests = [
        llm.engine.add_request(processor.engine_request)
        for processor in LocalClient(llm.engine, llm.template).create_output_processors(request)
    ]
    assert {completion.text for completion in llm.run_requests(engine_requests)} == {'"north"', '"south"'}
    assert matcher_class.call_count == 1


def test_upstream_request_continues_the_prefill():
    chat_input = ChatInput([make_user_message("A")], prefill=Message("assistant", "B"))
    _, body = build_upstream_request(GenerationRequest([chat_input]))
    assert body["messages"] == [make_user_message("A"), make_assistant_message("B")]
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)


def test_interleaved_upstream_calls_are_streamed_one_after_another():
    def build_fragment(index, arguments, name=None):
        return {"tool_calls": [{"index": index, "id": name, "function": {"name": name, "arguments": arguments}}]}

    messages = [
        build_fragment(0, '{"a"', "first"),
        build_fragment(1, '{"b"', "second"),
        {"content": "Text"},
        build_fragment(0, ": 1}"),
        build_fragment(1, ": 2}"),
    ]
    reader = UpstreamResponseReader(GenerationRequest(["A"], stream=True))
    choices = [*({"delta": message} for message in messages), {"finish_reason": "tool_calls"}]
    deltas = [*reader.read_chunk({"choices": choices}), *reader.build_final_deltas()]
    outputs = [(delta.arguments, delta.text, [call.arguments for call in delta.tool_calls]) for delta in deltas]
    expected = [("", "", ['{"a"']), (": 1}", "", ['{"b"']), (": 2}", "", []), ("", "Text", [])]
    assert list(filter(any, outputs)) == expected
