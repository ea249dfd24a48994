"""`StopStringFilter` against a search of the complete text."""

import random

from kvcompact.serving.stop_strings import StopStringFilter


def test_filtered_stream_equals_text_before_first_stop_string():
    rng = random.Random(0)
    for _ in range(2000):
        stop_strings = ["".join(rng.choices("ab", k=rng.randint(2, 6))) for _ in range(rng.randint(0, 3))]
        stop_filter = StopStringFilter(stop_strings)
        input_text = ""
        output_text = ""
        while len(input_text) < 20 and not stop_filter.matched_string:
            new_text = "".join(rng.choices("abc", k=rng.randint(0, 3)))
            input_text += new_text
            output_text += stop_filter.filter_text(new_text)
        first_match = min((input_text.index(stop) for stop in stop_strings if stop in input_text), default=None)
        assert output_text + stop_filter.pending_text == input_text[:first_match]
