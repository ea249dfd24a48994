"""A memory policy plug-in that inherits `append`'s anchor and recall, and keeps each message's first sentence.

kvcompact sweep --memory none,append,examples/first_sentences.py:FirstSentences
"""

from kvcompact.memory.chunks import Chunk, Stretch
from kvcompact.memory.policies import Append


class FirstSentences(Append):
    def chunk(self, stretch: Stretch, previous: Chunk | None) -> Chunk:
        lines = (f"{message.role}: {message.text.partition('. ')[0][:200]!r}" for message in stretch.messages)
        return stretch.chunk("\n".join(lines))
