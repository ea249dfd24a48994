"""The speed benchmark: the same workloads on each arm, timed token by token."""
