"""Predicts the speed of one plan, as `rowsplit bench` would measure it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from rowsplit.planning.cost import DECODE_DEPTH, PREFILL_TOKENS, PROMPT_TOKENS, Pace, matrix_bytes
from rowsplit.planning.host_traffic import HostTraffic
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.offload import summed, with_experts
from rowsplit_partition.cost import Link, StepCost, step_cost

_LONG_PROMPTS = (2048, 8192)


@dataclass(frozen=True)
class Prediction:
    """Tokens per second, for one stream."""

    decode: float
    prefill: float
    """Of a prompt of PREFILL_TOKENS."""
    pipelined_prefill: float
    """Of a long prompt, on whose chunks the groups overlap."""
    step: StepCost
    """One step of decode."""
    host: Sequence[HostTraffic] = ()
    """Of each group that has host-resident weights."""
    even_decode: float = 0.0
    """Decode if every expert were equally likely, and not at the assumed hit rate."""
    prefills: Mapping[int, float] = field(default_factory=dict)
    """With host-resident weights, longer prompts are faster. These are by the prompt's length."""
    even_prefills: Mapping[int, float] = field(default_factory=dict)
    """If every expert were equally likely, for those lengths and for PREFILL_TOKENS."""
    streamed_experts: Mapping[int, float] = field(default_factory=dict)
    """For the same lengths, the part of the host-resident experts that each step is assumed to fetch."""


def predict(fit: MemoryFit, depth: int = 0) -> Prediction:
    """For a context that already holds `depth` tokens."""
    predictor, most = Predictor(fit, depth), fit.limits.step_tokens
    host = tuple(predictor.host.values())
    tokens = most if host else min(PREFILL_TOKENS, most)
    long_prompts = [prompt for prompt in _LONG_PROMPTS if host and depth + prompt <= fit.limits.context]
    routed = [PREFILL_TOKENS, *long_prompts] if any(each.expert_bytes for each in host) else []
    return Prediction(
        predictor.decode(),
        predictor.prefill(PREFILL_TOKENS),
        tokens / predictor.chunk(tokens, tokens // 2).busiest_seconds,
        predictor.decode_step,
        host,
        predictor.decode(even=True),
        {prompt: predictor.prefill(prompt) for prompt in long_prompts},
        {prompt: predictor.prefill(prompt, even=True) for prompt in routed},
        {prompt: predictor.streamed_experts(min(prompt, most)) for prompt in routed},
    )


class Predictor:
    """Works out only the figures that are asked for. The context already holds `depth` tokens."""

    def __init__(self, fit: MemoryFit, depth: int = 0) -> None:
        self._fit, self._depth, sessions = fit, depth, fit.topology.sessions
        speeds = fit.profile.speeds(fit.topology.groups)
        self._speeds = [speeds[session.name] for session in sessions]
        self._link = cache(self._link_of)
        self._step = cache(self._step_cost)
        self.host = {
            ranks: _traffic(fit, ranks)
            for group in fit.plan.request.groups
            if (ranks := tuple(r for r in group if r in fit.offloads))
        }
        """By the ranks of each group that have host-resident weights."""

    @property
    def decode_step(self) -> StepCost:
        """With every weight at hand."""
        return self._step(1, DECODE_DEPTH)

    def decode(self, *, even: bool = False) -> float:
        """Tokens per second. With `even`, no expert is favoured."""
        waits = (
            each.decode_seconds(each.even_hit_rate if even else each.hit_rate) for each in self.host.values()
        )
        return 1 / (self.decode_step.seconds + sum(waits))

    def prefill(self, prompt: int, *, even: bool = False) -> float:
        """Tokens per second."""
        tokens = min(prompt, self._fit.limits.step_tokens)
        cost, chunks = self.chunk(tokens, prompt // 2, even=even), -(-prompt // tokens)
        return tokens * chunks / (cost.seconds + (chunks - 1) * cost.busiest_seconds)

    def pace(self) -> Pace:
        """For the request by which candidates are ranked."""
        return Pace(1 / self.decode(), 1 / self.prefill(PROMPT_TOKENS))

    def chunk(self, tokens: int, before: int, *, even: bool = False) -> StepCost:
        """The link works beside the arithmetic, so a step takes the longer one and a part of the other."""
        cost = self._step(tokens, before)
        streams = [
            replace(traffic, even=even).stream_seconds(tokens, self._borrowed_bytes(ranks, tokens))
            for ranks, traffic in self.host.items()
        ]
        exposed = max((traffic.exposed_part(tokens) for traffic in self.host.values()), default=0.0)

        def together(*seconds: float) -> float:
            return max(seconds) + exposed * min(seconds)

        return replace(
            cost,
            seconds=together(cost.seconds, sum(streams)),
            busiest_seconds=together(cost.busiest_seconds, max(streams, default=0.0)),
        )

    def streamed_experts(self, tokens: int) -> float:
        """The part of the host-resident experts that crosses the link in a step of so many tokens."""
        streamed = (
            traffic.streamed_expert_bytes(tokens, self._borrowed_bytes(ranks, tokens))
            for ranks, traffic in self.host.items()
        )
        return sum(streamed) / sum(traffic.expert_bytes for traffic in self.host.values())

    def _borrowed_bytes(self, ranks: Sequence[int], tokens: int) -> float:
        limits = self._fit.limits
        sizes = self._fit.sizes(limits)
        return sum(sizes[rank].least_pool_bytes for rank in ranks) * tokens / limits.step_tokens

    def _link_of(self, ranks: tuple[int, ...]) -> Link:
        fit, topology = self._fit, self._fit.topology
        link = fit.profile.link([topology.sessions[rank] for rank in ranks])
        return fit.costs.as_used(link, topology.transport, offloaded=bool(topology.offloads))

    def _step_cost(self, tokens: int, before: int) -> StepCost:
        costs = self._fit.costs
        work = costs.work(tokens, self._depth + before)
        return step_cost(self._fit.plan, work, costs.rows(tokens), self._speeds, self._link)


def _traffic(fit: MemoryFit, ranks: Sequence[int]) -> HostTraffic:
    """Of these ranks, which are of one group and all offload."""
    offloads, sizes = [fit.offloads[rank] for rank in ranks], fit.sizes(fit.limits)
    nodes = frozenset().union(*(offload.nodes for offload in offloads))
    traffic = HostTraffic(
        summed([offload.speeds for offload in offloads]),
        all(offload.pinned for offload in offloads),
        sum(max(sizes[rank].pool_bytes - sizes[rank].decode_pool_bytes, 0) for rank in ranks),
        sum(map(fit.host_dense_bytes, ranks)),
        sum(
            unit.op == "matmul" and any(task.node in nodes for task in unit.tasks) for unit in fit.costs.units
        ),
    )
    tasks = [task for task in fit.plan.tasks if task.node in nodes and task.node.op == "experts"]
    size_bytes = sum(
        matrix_bytes(task, r) for task in tasks for r in ranks if task.node in fit.offloads[r].nodes
    )
    layers = list({task.node.layer: (task.node,) for task in tasks}.values())
    limits = [offload.cache_bytes for offload in offloads if offload.cache_bytes is not None]
    return with_experts(traffic, layers, size_bytes, sum(limits) if limits else None)
