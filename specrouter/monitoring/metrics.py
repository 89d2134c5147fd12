"""Prometheus metrics, with vLLM's names where it has them. No label holds a user's text."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from specrouter.engine.control import EngineControl
from specrouter.engine.events import Stepped
from specrouter.engine.generation import Generation
from specrouter.monitoring.slo import ZONES, SloReport
from specrouter.monitoring.steps import Reading
from specrouter.names import Chain

PREFIX = "specrouter:"
_SECONDS = (
    *(0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6),  # Tokens, from a GPU's to a CPU's.
    *(1, 2.5, 5, 10, 20, 40, 80, 160, 640),  # Prompts, and whole answers.
)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, text, labels, registry=self.registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(PREFIX + name, text, registry=self.registry, buckets=buckets)

        self._drafts = counter("spec_decode_num_drafts", "Steps that verified a draft.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._by_position = counter(
            "spec_decode_num_accepted_tokens_per_pos",
            "The same, by place in the draft.",
            "position",
        )
        self._by_level = counter(
            "level_verdicts", "Tokens judged, by level.", "drafter", "verifier", "verdict"
        )
        self._by_context = counter(
            "context_verdicts",
            "Tokens judged by the target, by context length.",
            "context",
            "verdict",
        )
        self._rollbacks = counter(
            "rollbacks", "Verifications that ended in a rejection.", "verifier"
        )
        self._steps = counter("steps", "Steps after a request's first token.", "chain")
        self._plan_changes = counter("plan_changes", "Steps on another chain than the last.")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self._tokens = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Tokens looked for in the target's cache.")
        self._hits = counter("prefix_cache_hits", "Those that were found.")
        self._ended = counter("requests", "Requests that have ended.", "outcome")
        self._first_token = histogram("time_to_first_token_seconds", "From arrival.")
        self._between = histogram("inter_token_latency_seconds", "Between a stream's pieces.")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")

    def first_token(self, generation: Generation, seconds: float) -> None:
        prompt = len(generation.request.prompt)
        self._first_token.observe(seconds)
        self._tokens.inc()
        self._prompt_tokens.inc(prompt)
        self._queries.inc(prompt)
        self._hits.inc(max(0, prompt - generation.prefilled))

    def step(self, event: Stepped, reading: Reading, gap: float, chain_before: Chain) -> None:
        step = event.step
        self._between.observe(gap)
        self._tokens.inc(event.tokens)
        self._steps.labels(",".join(step.chain)).inc()
        self._plan_changes.inc(bool(chain_before) and chain_before != step.chain)
        if step.result.tree.size:
            accepted = min(step.result.accepted, event.tokens)
            self._drafts.inc()
            self._drafted.inc(step.result.tree.size)
            self._accepted.inc(accepted)
            for position in range(accepted):
                self._by_position.labels(position).inc()
            self._by_context.labels(reading.context, "accepted").inc(reading.accepted)
            self._by_context.labels(reading.context, "rejected").inc(reading.rejections)
        for verdict in filter(lambda verdict: verdict.outcomes, step.verdicts):
            pair, rejected = (verdict.drafter, verdict.verifier), not verdict.outcomes[-1][1]
            self._by_level.labels(*pair, "accepted").inc(len(verdict.outcomes) - rejected)
            if rejected:
                self._by_level.labels(*pair, "rejected").inc()
                self._rollbacks.labels(verdict.verifier).inc()

    def ended(self, generation: Generation, seconds: float) -> None:
        self._ended.labels(generation.outcome).inc()
        if generation.outcome in ("stop", "length"):
            self._whole.observe(seconds)


def gauges(control: EngineControl, slo: SloReport, differed: int) -> list[Metric]:
    """The engine's state just now."""

    def gauge(name: str, text: str, values: Any, *labels: str) -> Metric:
        family = GaugeMetricFamily(PREFIX + name, text, labels=labels)
        for key, value in values.items() if labels else [((), values)]:
            if value is not None:
                family.add_metric(key, value)
        return family

    active, occupancy = control.chain()["active"], control.occupancy()
    observed = active["observed_ms_per_token"]
    error = observed and active["predicted_ms_per_token"] / observed - 1
    return [
        gauge("num_requests_running", "Requests in the batch.", occupancy.running),
        gauge("num_requests_waiting", "Requests in the queue.", occupancy.waiting),
        gauge("kv_cache_usage_perc", "The fullest KV pool's use, from 0 to 1.", occupancy.kv_usage),
        gauge(
            "active_chain",
            "1 for the chain that is running.",
            {(",".join(active["chain"]),): 1},
            "chain",
        ),
        gauge("prediction_error", "The active chain's predicted ÷ observed time, less 1.", error),
        gauge("acceptance", "Accepted ÷ (accepted + rejections), lately.", slo["acceptance"]),
        gauge("speedup", "Over plain decoding, lately.", slo["speedup"]),
        gauge(
            "slo_zone",
            "1 for the present zone.",
            {(z,): int(z == slo["zone"]) for z in ZONES},
            "zone",
        ),
        gauge("drifting_pairs", "Pairs whose acceptance has fallen.", len(slo["drift"])),
        gauge("rollout_share", "The share of requests that speculate.", control.policy.share),
        gauge("guard_tripped", "1 if the guard set that to 0.", bool(control.policy.guard_reason)),
        CounterMetricFamily(
            PREFIX + "num_preemptions", "Requests that gave up their pages.", occupancy.preemptions
        ),
        CounterMetricFamily(
            PREFIX + "audit_differences", "Audited answers that differed.", differed
        ),
    ]


def of_replicas(replicas: Mapping[int, list[Metric]], count: int) -> list[Metric]:
    down = GaugeMetricFamily(PREFIX + "replicas_down", "Those not serving.", count - len(replicas))
    return [down, *merge(replicas, "replica" if count > 1 else None)]


def residency(loaded: Mapping[str, bool]) -> Metric:
    family = GaugeMetricFamily(PREFIX + "model_loaded", "1 while it is loaded.", labels=["model"])
    for name, is_loaded in loaded.items():
        family.add_metric([name], is_loaded)
    return family


def merge(sources: Mapping[Any, list[Metric]], name: str | None) -> list[Metric]:
    """With a `name`, each sample gets a label of that name, which holds its source's key."""
    merged: dict[str, Metric] = {}
    for key, families in sources.items():
        label = {name: str(key)} if name else {}
        for family in families:
            whole = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            whole.samples += (s._replace(labels=s.labels | label) for s in family.samples)
    return list(merged.values())


def render(families: list[Metric]) -> bytes:
    class Given:
        def collect(self) -> Iterator[Metric]:
            for family in families:
                family.samples = [s for s in family.samples if not s.name.endswith("_created")]
                yield family

    return generate_latest(Given())
