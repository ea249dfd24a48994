"""The Prometheus metrics that /metrics reports."""

import time
from collections.abc import AsyncIterator, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvcompact.server.request_log import GenerationRecord, current_generation_record
from kvcompact.serving.protocol import ChoiceDelta, GenerationClient, GenerationStream

METRIC_PREFIX = "kvcompact_"
TTFT_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
# Each key is both a metric name and a field of `FinishInfo`.
_TOKEN_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished choices",
    "cached_tokens": "Prompt tokens that the prefix cache supplied",
    "completion_tokens": "Tokens that finished choices generated",
    "kv_compacted_tokens": "Tokens of finished choices whose KV was compacted",
    "memory_saved_tokens": "Tokens that the memory policy removed from prompts",
    "memory_spent_tokens": "Prompt and completion tokens that the memory policy consumed",
}


class ServerMetrics(Collector):
    def __init__(self, client: GenerationClient) -> None:
        self._client = client
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._request_counter = Counter(
            f"{METRIC_PREFIX}requests", "Requests, by HTTP status", ["status"], registry=self.registry
        )
        self._ttft_histogram = Histogram(
            f"{METRIC_PREFIX}ttft_seconds",
            "Time to the first token, queueing included",
            buckets=TTFT_BUCKET_SECONDS,
            registry=self.registry,
        )
        self._cache_hit_counter = Counter(
            f"{METRIC_PREFIX}prefix_cache_hits", "Choices that reused cached KV", registry=self.registry
        )
        self._token_counters = {
            name: Counter(METRIC_PREFIX + name, description, registry=self.registry)
            for name, description in _TOKEN_COUNTERS.items()
        }

    def collect(self) -> Iterator[Metric]:
        for sample in self._client.collect_metrics():
            family = CounterMetricFamily if sample.name.endswith("_total") else GaugeMetricFamily
            yield family(METRIC_PREFIX + sample.name, sample.description, sample.value)

    def record_request(self, status_code: int | None) -> None:
        """Count one request. `status_code` is None if the client disconnected before the response started."""
        self._request_counter.labels(status_code or "abandoned").inc()

    async def record_stream(self, stream: GenerationStream, start_time: float) -> AsyncIterator[ChoiceDelta]:
        """Yield the deltas of `stream`, and record their token counts and the time from `start_time` to the first."""
        record = current_generation_record.get(GenerationRecord())
        try:
            async for delta in stream:
                if record.ttft_seconds is None:
                    record.ttft_seconds = time.monotonic() - start_time
                    self._ttft_histogram.observe(record.ttft_seconds)
                if delta.finish:
                    record.finish_infos.append(delta.finish)
                    if delta.finish.cached_tokens:
                        self._cache_hit_counter.inc()
                    for name, counter in self._token_counters.items():
                        counter.inc(getattr(delta.finish, name))
                yield delta
        except Exception:
            record.has_failed = True
            raise
