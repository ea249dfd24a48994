"""Everything that touches the device in a step: the model runner, compaction and sampling."""
