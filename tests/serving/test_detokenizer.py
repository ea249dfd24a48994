"""Tests the text offsets of decoded tokens."""

from kvcompact.serving.detokenizer import Detokenizer, compute_prompt_offsets


def test_offsets_skip_added_prefixes_and_count_invalid_bytes():
    assert compute_prompt_offsets([b"<s>", b" The", b" river"], "The river") == [0, 0, 3]
    detokenizer = Detokenizer()
    decoded_tokens = [detokenizer.decode_token(token) for token in (b"\xec", b"\x84", b"a", b"\x84", b"b")]
    assert decoded_tokens == [(0, ""), (0, ""), (1, "\ufffda"), (2, "\ufffd"), (3, "b")]
