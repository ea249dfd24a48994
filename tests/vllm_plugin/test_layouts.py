import pytest

from kvcompact.errors import ConfigError
from kvcompact.vllm_plugin.layouts import LayoutPlanner, count_peak_slots, find_layout_index
from tests.support.engine_config import SPAN_METHOD, WINDOW_METHOD, create_config

MAX_MODEL_LEN = 3000


def create_planner(num_pool_slots, method=SPAN_METHOD, max_context=MAX_MODEL_LEN):
    options = {"ratio": 8, "window": 50, "span_size": 64, "compaction_interval": 128, "max_context": max_context}
    return LayoutPlanner(create_config(1024, method, **options), MAX_MODEL_LEN, num_pool_slots)


@pytest.mark.parametrize("method", [SPAN_METHOD, WINDOW_METHOD], ids=["spans", "window"])
@pytest.mark.parametrize("num_prefix_tokens", [0, 100, 900, 2900])
def test_every_token_fits_the_positions_and_the_pool_with_any_prefix(method, num_prefix_tokens):
    layouts = create_planner(800, method).plan_layouts(num_prefix_tokens)
    token_layouts = [(index, layouts[find_layout_index(layouts, index)]) for index in range(MAX_MODEL_LEN)]
    assert max(index - layout.position_offset for index, layout in token_layouts) < 1024
    peak_slots = max(index + 1 - layout.num_removed_slots for index, layout in token_layouts)
    assert peak_slots == count_peak_slots(layouts, MAX_MODEL_LEN) <= 800


def test_prefix_is_shortened_only_if_it_does_not_fit():
    assert create_planner(2000).plan_layouts(600)[0].raw_start == 600
    assert create_planner(900).plan_layouts(600)[0].raw_start == 300


def test_max_model_len_beyond_the_pool_or_the_positions_is_rejected():
    with pytest.raises(ConfigError, match="KV cache has 400"):
        create_planner(400)
    with pytest.raises(ConfigError, match="1,024 positions"):
        LayoutPlanner(create_config(1024, ratio=8, window=1000, max_context=2000), 2000, 10**6)
