"""Decodes token bytes incrementally, and tracks each token's character offset in the text."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.text_length = 0

    def decode_token(self, token_bytes: bytes) -> tuple[int, str]:
        """Return the index of the character that holds the token's first byte, and the newly completed text."""
        pending_bytes = self._decoder.getstate()[0]
        # Pending bytes that the token does not continue become replacement characters before it.
        replaced_count = max(0, len((pending_bytes + token_bytes[:1]).decode(errors="replace")) - 1)
        text_offset = self.text_length + replaced_count
        text = self._decoder.decode(token_bytes)
        self.text_length += len(text)
        return text_offset, text

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


def compute_prompt_offsets(token_bytes: Sequence[bytes], text: str) -> list[int]:
    """Return each token's offset in `text`, which lacks any BOS token or leading space that the tokenizer added."""
    detokenizer = Detokenizer()
    decoded_tokens = [detokenizer.decode_token(token) for token in token_bytes]
    added_length = max(0, "".join(token_text for _, token_text in decoded_tokens).rfind(text))
    return [min(max(0, offset - added_length), len(text)) for offset, _ in decoded_tokens]
