"""The support table in docs/models.md is derived from the tests. Run this module to regenerate it."""

import re
from pathlib import Path

from tests.engine import test_compaction
from tests.kv_cache import test_prefix_cache
from tests.models import test_parity
from tests.offload import test_offloading
from tests.support import tiny
from tests.training import test_trainer

DOCS_PATH = Path(__file__).parents[2] / "docs" / "models.md"
TABLE_PATTERN = re.compile(r"^\| Family .*?\n\n", re.MULTILINE | re.DOTALL)
TEST_BY_COLUMN = {
    "Matches transformers": test_parity.test_mixed_batches_with_chunked_prefill_match_transformers,
    "Compacts": test_compaction.test_identity_compaction_matches_transformers,
    "Trains": test_trainer.test_trained_compactor_compacts_in_both_modes,
    "Prefix reuse": test_prefix_cache.test_prefix_cache_hit_prefills_only_new_tokens,
    "Restart": test_offloading.test_restarted_engine_restores_blocks_from_disk,
}
# The checkpoints that test_real_model.py runs, by model_type.
REAL_CHECKPOINTS = {"llama": "SmolLM2", "granitemoehybrid": "Granite 4.0 350M", "smollm3": "SmolLM3-3B"}


def get_tested_variants(test_function):
    return set(next(mark.args[1] for mark in test_function.pytestmark if mark.args[0] == "family"))


def render_support_table():
    tested_variants = [get_tested_variants(test_function) for test_function in TEST_BY_COLUMN.values()]
    header = ["Family", "Variants tested", *TEST_BY_COLUMN, "Real weights"]
    rows = [header, ["---"] * len(header)]
    for model_type in sorted({model_type for model_type, _ in tiny.FAMILIES.values()}):
        variants = [name for name, (variant_type, _) in tiny.FAMILIES.items() if variant_type == model_type]
        cells = ["yes" if tested.intersection(variants) else "not tested" for tested in tested_variants]
        rows.append([f"`{model_type}`", "; ".join(variants), *cells, REAL_CHECKPOINTS.get(model_type, "not tested")])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n"


def test_documented_table_matches_the_tests():
    assert TABLE_PATTERN.search(DOCS_PATH.read_text())[0] == render_support_table()


if __name__ == "__main__":
    DOCS_PATH.write_text(TABLE_PATTERN.sub(lambda _: render_support_table(), DOCS_PATH.read_text()))
