"""Recall's ranking, its bounded use of the embedder, and its independence of caches and later messages."""

import numpy as np
import pytest

from kvcompact.memory import recall
from kvcompact.memory.keyword_index import KeywordIndex
from kvcompact.memory.recall import PassageRetriever, RecallQuery
from tests.support.conversations import (
    FakeEmbedder,
    create_memory,
    generate_turns,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)

FACT = "my automobile needs paint"


class FakeStaticEmbedder(FakeEmbedder):
    def embed_static(self, texts):
        return FakeEmbedder()(texts)


def recall_text(memory, messages, number=None, max_tokens=100):
    """Return the recalled text for message `number`, by default the last, with all earlier messages compacted."""
    number = number or len(messages)
    config = memory.render_config
    with memory.load_conversation(messages, now=False) as conversation:
        query = RecallQuery.from_message(messages[number - 1]["content"], number)
        retriever = PassageRetriever(conversation.history, config.embedder, config.token_estimator, query, True)
        return retriever.retrieve_text(max_tokens, number - 1, (), "")


def build_history(num_turns, question="Which car?"):
    return [
        *generate_turns(20),
        make_user_message(FACT),
        *generate_turns(num_turns, 1)[1:],
        make_user_message(question),
    ]


def test_long_history_embeds_a_bounded_set_that_includes_semantic_matches():
    embedder = FakeStaticEmbedder()
    assert FACT in recall_text(create_memory(embedder=embedder), build_history(1000), max_tokens=5000)
    assert embedder.num_embedded < recall.MAX_EMBEDDED_CHARACTERS / 100


def test_restart_reads_passage_embeddings_from_the_log(tmp_path):
    embedders = [FakeEmbedder(), FakeEmbedder()]
    texts = [recall_text(create_memory(embedder=item, log=tmp_path / "log"), build_history(5)) for item in embedders]
    assert FACT in texts[0] and texts[0] == texts[1]
    assert [embedder.num_embedded for embedder in embedders] == [51, 1]


@pytest.mark.parametrize("embedder_class", [FakeStaticEmbedder, FakeEmbedder, lambda: None])
def test_result_is_independent_of_earlier_searches_later_messages_and_rewinds(embedder_class):
    messages = build_history(150, "Which car is near the willow harbour?")
    expected_text = recall_text(create_memory(embedder=embedder_class()), messages, max_tokens=300)
    memory = create_memory(embedder=embedder_class())
    for end in range(101, len(messages), 40):
        recall_text(memory, messages[:end])
    recall_text(memory, [*messages[:-4], make_user_message("A car, a willow and a zeppelin.")])
    later_messages = [make_user_message("willow car paint " * 20)] * 50
    assert recall_text(memory, [*messages, *later_messages], len(messages), 300) == expected_text != ""


def test_result_has_no_text_of_another_conversation_with_the_same_prefix():
    memory = create_memory(embedder=FakeStaticEmbedder())
    prefix = generate_turns(20)
    question = make_user_message("Which car?")
    assert FACT in recall_text(memory, [*prefix, make_user_message(FACT), question])
    text = recall_text(memory, [*prefix, make_user_message("a red car"), question])
    assert "a red car" in text and FACT not in text


def test_named_speaker_outranks_messages_that_mention_the_name():
    messages = [
        make_user_message("I keep a parrot.", name="Ana"),
        *[message | {"name": "Cy"} for message in generate_turns(10)],
        make_user_message("Ana, I keep a parrot and a parrot cage.", name="Ben"),
        make_user_message("Which parrot is Ana's?"),
    ]
    assert recall_text(create_memory(), messages, max_tokens=14) == "Ana: I keep a parrot."


@pytest.mark.parametrize(
    ("name", "text", "question"),
    [("田中", "鸚鵡を飼っています", "田中さんの鸚鵡は"), ("Ana", "I am Ana.", "Who is Ana?")],
)
def test_removing_the_speaker_name_leaves_a_usable_query(name, text, question):
    messages = [make_user_message(text, name=name), *generate_turns(10), make_user_message(question)]
    assert text in recall_text(create_memory(embedder=None), messages)


def test_naming_a_speaker_does_not_penalize_tool_results():
    messages = [make_user_message("Hello.", name="user")]
    for index in range(8):
        messages += [make_tool_call_message(str(index)), make_tool_result(str(index), "id 7") | {"name": "look"}]
    assert "id 7" in recall_text(create_memory(embedder=None), [*messages, make_user_message("Which user id?")])


def test_query_without_a_match_recalls_nothing():
    assert recall_text(create_memory(embedder=None), build_history(5, "Any zeppelin?")) == ""


def test_only_the_highest_scoring_messages_restate_their_dates():
    messages = [make_user_message(f"I saw heron {index} yesterday.", timestamp="2023-05-08") for index in range(8)]
    text = recall_text(create_memory(), [*messages, *generate_turns(20), make_user_message("Heron?")], max_tokens=400)
    body = text.partition(recall.BEST_MATCH_TITLE)[0]
    assert (body.count("yesterday = 7 May 2023"), body.count("on 7 May 2023")) == (8, recall.NUM_RESTATED)


def test_keyword_index_matches_stems_and_ignores_diacritics():
    index = KeywordIndex()
    documents = (["painted", "café", "the"], ["paints", "paints", "wall"], ["the", "wall"])
    assert [index.add_document(terms) for terms in documents] == [2, 1, 0]
    scores = index.score_documents(["painting", "the"], 3)
    assert scores[1] > scores[0] > scores[2] == 0
    assert np.flatnonzero(index.score_documents(["cafe"], 3)).tolist() == [0]
    index.truncate_documents(1)
    assert index.add_document(["wall", "paint"]) == 1
