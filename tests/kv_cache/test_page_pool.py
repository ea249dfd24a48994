"""Tests the page pool's reference counts."""

import pytest

from kvcompact.kv_cache.page_pool import PagePool


def test_check_invariants_detects_a_leak_and_a_use_after_free():
    pool = PagePool(8)
    page_ids = pool.allocate_pages(3)
    pool.check_invariants([page_ids])
    with pytest.raises(AssertionError, match="wrong reference counts"):
        pool.check_invariants([page_ids[:2]])
    pool.decrement_refs(page_ids[:1])
    with pytest.raises(AssertionError, match="wrong reference counts"):
        pool.check_invariants([page_ids])
