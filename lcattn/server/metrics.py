"""What /metrics reports."""

import functools
from collections.abc import Callable

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from lcattn.engine.cache.tiers import TIERS
from lcattn.engine.engine import Engine
from lcattn.engine.scheduler.scheduler import Scheduler

_SECONDS = [0.01 * 2**n for n in range(17)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="lcattn", registry=registry)

        self.requests = counter(
            "requests", "Requests; 499 is a closed connection.", "route", "status"
        )
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests.")
        self.cached_tokens = counter("cached_tokens", "Those of them that were in the cache.")
        self.generated_tokens = counter("generation_tokens", "Generated tokens.")
        self.first_token_seconds = Histogram(
            "lcattn_time_to_first_token_seconds",
            "From queueing a request to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )

    def watch(self, engine: Engine, num_queued: Callable[[], int]) -> None:
        """`num_queued` counts the sequences that have not reached the scheduler."""

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, namespace="lcattn", registry=self.registry).set_function(read)

        def total(read: Callable[[Scheduler], float]) -> float:
            return sum(read(replica.scheduler) for replica in engine.replicas)

        def usage(scheduler: Scheduler) -> float:
            return scheduler.cache.usage / len(engine.replicas)

        gauge(
            "num_requests_running",
            "Sequences in the batch.",
            lambda: total(lambda x: len(x.running)),
        )
        gauge(
            "num_requests_waiting",
            "Sequences in line.",
            lambda: total(lambda x: len(x.waiting)) + num_queued(),
        )
        gauge(
            "num_preemptions",
            "Sequences that gave up their pages.",
            lambda: total(lambda x: x.num_preemptions),
        )
        gauge("draft_tokens", "Tokens that were drafted.", lambda: total(lambda x: x.num_drafts))
        gauge("accepted_tokens", "Those that were kept.", lambda: total(lambda x: x.num_accepted))
        gauge(
            "kv_cache_usage_perc",
            "The share of pages that running sequences hold, from 0 to 1.",
            lambda: total(usage),
        )
        hits = Gauge(
            "lcattn_cache_hit_tokens",
            "Tokens that were taken from the cache, by where they were found.",
            ["tier"],
            registry=self.registry,
        )
        for tier in TIERS:
            hits.labels(tier).set_function(
                functools.partial(engine.tiers.hit_tokens.__getitem__, tier)
            )
