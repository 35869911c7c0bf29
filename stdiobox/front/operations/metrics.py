"""Prometheus metrics. No label holds a subject, a profile or any text that a caller or a child chose."""

from collections import Counter as Count
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import trio
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stdiobox import logs
from stdiobox.calls import CallPath
from stdiobox.counters import Counters
from stdiobox.instances.instance import InstanceState
from stdiobox.refusals import Refusal
from stdiobox.store.records import AuditRow, ProfileState

LATENCY_BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
STORE_WAIT_SECONDS = 2
UNKNOWN_TOOL = "(unknown)"

Health = Callable[[], Mapping[str, Any]]

# These describe the daemon, and are the same whichever provider is asked.
_OF_THE_BOX = ("stdiobox_log_", "process_", "stdiobox_replay_")
_TOTALS = {
    "instance_starts_total": "Children that answered the handshake.",
    "instance_crashes_total": "Children that exited, froze or wrote an unreadable line.",
    "instance_evictions_total": "Idle children that were stopped to make room.",
    "spare_starts_total": "Spare children that answered the handshake.",
    "spare_claims_total": "Instances that got a spare child.",
    "spare_failures_total": "Spare children that failed to start, ended or called out.",
    "stderr_suppressed_total": "Lines from children that the rate limit kept out of the log.",
    "forms_issued_total": "Form links issued.",
    "forms_submitted_total": "Forms saved.",
}


class Metrics(Collector):
    def __init__(self, calls: CallPath, own_tools: Collection[str], replay_limit: int) -> None:
        self._calls = calls
        self._profiles: dict[str, int] = {}
        self._tools = {*calls.catalog.tools, *own_tools}
        self._replay_limit = replay_limit
        self.registry = registry = CollectorRegistry()
        self._by_tool = Counter("stdiobox_calls", "Identified calls.", ("tool", "outcome"), registry=registry)
        self._latency = Histogram(
            "stdiobox_call_duration_seconds",
            "From admission to the answer.",
            buckets=LATENCY_BUCKET_SECONDS,
            registry=registry,
        )
        self._egress = Counter(
            "stdiobox_egress_refusals", "Requests that the shield refused.", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, row: AuditRow) -> None:
        if row.tool is not None:
            self._by_tool.labels(row.tool if row.tool in self._tools else UNKNOWN_TOOL, row.outcome).inc()
            self._latency.observe((row.duration_ms or 0) / 1000)
        elif row.event == "refusal" and row.detail and isinstance(count := row.detail.get("count"), int):
            self._egress.inc(count)

    async def refresh(self) -> None:
        """While the store is away or slow, the last counts stand."""
        with suppress(Refusal), trio.move_on_after(STORE_WAIT_SECONDS):
            self._profiles = await self._calls.health.count_by_state()

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        counters, supervisor = self._calls.counters, self._calls.supervisor
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"stdiobox_{name}", meaning, getattr(counters, name))
        refusals = CounterMetricFamily("stdiobox_refusals", "Refusals, identified or not.", labels=["code"])
        for code, count in counters.refusals_total.items():
            refusals.add_metric([code], count)
        yield refusals
        states = Count(view.state for view in supervisor.views().values())
        instances = GaugeMetricFamily("stdiobox_instances", "Instances by state.", labels=["state"])
        for state in InstanceState:
            instances.add_metric([state.value], states[state])
        yield instances
        profiles = GaugeMetricFamily("stdiobox_profiles", "Profiles by state.", labels=["state"])
        for name in ProfileState:
            profiles.add_metric([name], self._profiles.get(name, 0))
        yield profiles
        yield GaugeMetricFamily("stdiobox_instances_limit", "BOX_MAX_INSTANCES.", supervisor.limit)
        yield GaugeMetricFamily("stdiobox_spares", "Spare children that are ready.", supervisor.spares.ready)
        yield CounterMetricFamily("stdiobox_log_lines_dropped", "Nobody read them.", logs.dropped_lines())
        remembered = self._calls.replay_guard.remembered
        yield GaugeMetricFamily("stdiobox_replay_entries", "Spent assertions remembered.", remembered)
        yield GaugeMetricFamily(
            "stdiobox_replay_entries_limit", "BOX_REPLAY_MAX_ENTRIES.", self._replay_limit
        )


class ByProvider(Collector):
    """The metrics of several providers, told apart by the label `provider`."""

    def __init__(self, each: Mapping[str, Metrics], health: Health, counters: Counters) -> None:
        """`counters` has what was refused at `/mcp` before any provider was chosen."""
        self._counters = counters
        self._each = each
        self._health = health

    def observe(self, row: AuditRow) -> None:
        if metrics := self._each.get(row.provider or ""):
            metrics.observe(row)

    async def refresh(self) -> None:
        async with trio.open_nursery() as counting:
            for metrics in self._each.values():
                counting.start_soon(metrics.refresh)

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, metrics in self._each.items():
            for family in metrics.registry.collect():
                if family.name.startswith(_OF_THE_BOX):
                    families.setdefault(family.name, family)
                    continue
                joined = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                joined.samples += [s._replace(labels={"provider": name, **s.labels}) for s in family.samples]
        for code, count in self._counters.refusals_total.items():
            families["stdiobox_refusals"].add_sample(
                "stdiobox_refusals_total", {"provider": "", "code": code}, count
            )
        yield from families.values()
        up = GaugeMetricFamily("stdiobox_provider_up", "0 when it serves nobody.", labels=["provider"])
        for name, health in self._health()["providers"].items():
            up.add_metric([name], health["status"] != "unavailable")
        yield up
