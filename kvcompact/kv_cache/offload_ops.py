"""The copies and sketches that `--kv offload` needs around one forward pass, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvcompact.kv_cache.segments import PageIds


class PageCopy(NamedTuple):
    """Corresponding pages of the device pool and of the host pool, in flat arrays."""

    device_page_ids: PageIds
    host_page_ids: PageIds


class SketchTask(NamedTuple):
    sketch_id: int
    host_page_ids: PageIds  # [heads, PAGES_PER_SKETCH_BLOCK]
    is_first_block: bool


@dataclass
class OffloadOps:
    """The worker applies the fields in order, with the forward pass between the second and the third."""

    uploads: list[PageCopy] = field(default_factory=list)
    restored_sketches: list[SketchTask] = field(default_factory=list)
    downloads: list[PageCopy] = field(default_factory=list)
    new_sketches: list[SketchTask] = field(default_factory=list)
