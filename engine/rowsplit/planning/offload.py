"""Chooses which weights a GPU session leaves in host memory, and who computes with them.

With pinned memory all experts leave, since a cache serves them better than whole layers would. Of dense
matrices, as few leave as will do: the largest first, spread evenly over the layers. The head never leaves.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from rowsplit.device import Device
from rowsplit.device_spec import host_of
from rowsplit.errors import InputError
from rowsplit.lower.offload.spec import SMALL_STEP_ROWS, HostSpeeds, Offload
from rowsplit.ops.common.builder import Matrix
from rowsplit.planning.candidates import Offer
from rowsplit.planning.cost import CostModel, matrix_bytes
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.host_shares import Claim, Share
from rowsplit.planning.host_traffic import HostTraffic
from rowsplit.planning.memory_budget import size_text
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.offload_steps import DENSE_STEP_TOKENS, StepSearch
from rowsplit.planning.sessions import SessionSpec
from rowsplit.planning.topology import STEP_TOKENS, Topology
from rowsplit_partition.graph import Node
from rowsplit_partition.plan import PlanRequest, Task

Bundle = tuple[Node, ...]
"""Nodes that move together: a layer's experts, or matmuls that are fused."""

_EXPERT_STEP_TOKENS = 8192
"""Experts cross the link for far less arithmetic than dense matrices, so only a longer step hides it."""
_UNPINNED_BYTES_PER_SECOND = 1e10


class Movable:
    """The nodes of one graph whose matrices may be in host memory."""

    def __init__(self, costs: CostModel) -> None:
        graph = costs.graph
        routers = {node.inputs[0] for node in graph.nodes if node.op == "route"}
        experts: dict[int, list[Node]] = {}
        dense: dict[int, list[Bundle]] = {}
        for unit in costs.units:
            # The only experts after the last layer are those of a multi-token prediction head.
            layers = range(graph.layers + (unit.op == "experts"))
            nodes = tuple(t.node for t in unit.tasks if t.node.op == unit.op and t.node.layer in layers)
            if unit.op == "experts" and nodes:
                experts.setdefault(nodes[0].layer, []).extend(nodes)
            elif unit.op == "matmul" and nodes and not any(node.output in routers for node in nodes):
                dense.setdefault(nodes[0].layer, []).append(nodes)
        self.experts: list[Bundle] = [tuple(experts[layer]) for layer in sorted(experts, key=_scattered)]
        places = {
            bundle: (place, _scattered(layer))
            for layer, bundles in dense.items()
            for place, bundle in enumerate(sorted(bundles, key=size_of, reverse=True))
        }
        self.dense = sorted(places, key=places.__getitem__)
        multiplied = {value.name for node in graph.nodes if node.op == "matmul" for value in node.held}
        tables: dict[str, Bundle] = {}
        for node in graph.nodes:
            if node.op == "embed" and (name := node.held[0].name) not in multiplied:
                tables[name] = (*tables.get(name, ()), node)
        self.embeddings = list(tables.values())
        """Those that the head does not share."""


class Offloader:
    """Places host-resident weights for one model and offer."""

    def __init__(self, offer: Offer, profile: HardwareProfile, costs: CostModel) -> None:
        self._offer, self._profile, self._costs = offer, profile, costs
        self._asked = offer.options.host_expert_layers
        self._held: dict[tuple[PlanRequest, int], dict[Bundle, int]] = {}

    @cached_property
    def _movable(self) -> Movable:
        return Movable(self._costs)

    @cached_property
    def _experts(self) -> list[Bundle]:
        """Those that may leave."""
        return [b for b in self._movable.experts if self._asked is None or b[0].layer < self._asked]

    @cached_property
    def _expert_bytes(self) -> int:
        return sum(map(size_of, self._experts))

    @cached_property
    def _dense_edges(self) -> list[int]:
        """The bytes that have left before each dense bundle does, and after the last."""
        return list(accumulate(map(size_of, self._movable.dense), initial=0))

    @cached_property
    def is_forced(self) -> bool:
        """Whether the options put experts in host memory, needed or not."""
        return bool(self._asked and any(map(can_offload, self._offer.sessions)) and self._experts)

    @cached_property
    def has_fixed_cache(self) -> bool:
        """Whether the options ask for a cache of experts, and there can be one."""
        sessions = filter(can_offload, self._offer.sessions)
        return bool(
            self._offer.options.expert_cache_bytes and any(map(self._pins, sessions)) and self._experts
        )

    @cached_property
    def most_bytes(self) -> int:
        """All that can leave."""
        return sum(map(size_of, (*self._experts, *self._movable.dense, *self._movable.embeddings)))

    def estimate(self, groups: Sequence[Sequence[SessionSpec]], lacking_bytes: float) -> HostTraffic:
        """For GPUs that cannot hold so much of the model, as if the first group ran every layer."""
        group = max(groups, key=len)
        speeds = [self._speeds(session, groups) for session in group]
        pinned, expert_bytes = all(map(self._pins, group)), self._expert_bytes
        if pinned:
            lacking_bytes = max(lacking_bytes - sum(map(size_of, self._movable.embeddings)), 0.0)
        leaving_bytes = ram_bytes(groups) if pinned else lacking_bytes
        part = 1.0 if self.is_forced else min(leaving_bytes / (expert_bytes or 1), 1.0)
        dense_bytes = max(lacking_bytes - expert_bytes, 0.0)
        matmuls = bisect_left(self._dense_edges, dense_bytes)
        pool_bytes = max(part * expert_bytes - lacking_bytes, 0.0) * pinned
        traffic = HostTraffic(summed(speeds), pinned, pool_bytes, dense_bytes, matmuls)
        layers = round(part * len(self._experts))
        return with_experts(
            traffic, self._experts[:layers], part * expert_bytes, self._offer.options.expert_cache_bytes
        )

    def place(
        self,
        topology: Topology,
        context: int,
        fit_of: Callable[[Topology], MemoryFit],
        seconds: Callable[[MemoryFit], float],
        *,
        nearest: bool,
    ) -> MemoryFit:
        """The best step for which enough weights can leave; or else, if asked, the one that comes nearest."""
        self._check_cache()
        sessions = topology.sessions
        bundles: dict[int, list[Bundle]] = {}
        claims: dict[int, Claim] = {}
        for rank in (rank for rank, session in enumerate(sessions) if can_offload(session)):
            order, first = self._order(self._pins(sessions[rank]))
            sizes = self._bundle_bytes(topology.request, rank)
            bundles[rank] = [bundle for bundle in order if sizes[bundle]]
            wanted = sum(bool(sizes[bundle]) for bundle in order[:first])
            claims[rank] = Claim([sizes[bundle] for bundle in bundles[rank]], wanted * self.is_forced, wanted)

        def size(shares: Mapping[int, Share], step_tokens: int) -> MemoryFit:
            offloads = {
                rank: self._offload(sessions[rank], topology, [bundles[rank][at] for at in share])
                for rank, share in shares.items()
                if share
            }
            return fit_of(replace(topology, offloads=offloads, step_tokens=step_tokens))

        cached = bool(self._experts) and all(self._pins(sessions[rank]) for rank in bundles)
        whole_context = max(1 << (context - 1).bit_length(), STEP_TOKENS)
        longest = min(_EXPERT_STEP_TOKENS if cached else DENSE_STEP_TOKENS, whole_context)
        shortest = longest if self._offer.options.step_tokens else SMALL_STEP_ROWS
        hosts = {rank: host_of(sessions[rank].name) for rank in claims}
        return StepSearch(claims, hosts, context, size).best_fit(longest, shortest, seconds, nearest=nearest)

    def _check_cache(self) -> None:
        if self._experts and (cache_bytes := self._offer.options.expert_cache_bytes):
            least = min(size_of(bundle) // bundle[0].held[0].axes[0].size for bundle in self._experts)
            if cache_bytes < least:
                raise InputError(
                    f"--expert-cache is {size_text(cache_bytes)}, and one expert takes {size_text(least)}; "
                    "give a size like 4G, or 0 for none."
                )

    def _bundle_bytes(self, request: PlanRequest, rank: int) -> dict[Bundle, int]:
        """What `rank` holds of each bundle that may leave."""
        if (request, rank) not in self._held:
            tasks, movable = {task.node: task for task in self._costs.plan(request).tasks}, self._movable
            self._held[request, rank] = {
                bundle: _held_bytes([tasks[node] for node in bundle], rank)
                for bundle in (*self._experts, *movable.dense, *movable.embeddings)
            }
        return self._held[request, rank]

    def _order(self, pinned: bool) -> tuple[list[Bundle], int]:
        """The bundles in the order in which they leave, and how many leave at first."""
        experts, dense, embeddings = self._experts, self._movable.dense, self._movable.embeddings * pinned
        if self.is_forced:
            return [*experts, *embeddings, *dense], len(experts)
        return [*embeddings, *experts, *dense], max(len(embeddings) + len(experts) * pinned, 1)

    def _pins(self, session: SessionSpec) -> bool:
        return self._offer.pinning and session.device.reads_host_memory

    def _offload(self, session: SessionSpec, topology: Topology, bundles: Sequence[Bundle]) -> Offload:
        nodes = frozenset(node for bundle in bundles for node in bundle)
        cache_bytes = (
            self._offer.options.expert_cache_bytes if any(n.op == "experts" for n in nodes) else None
        )
        if cache_bytes:
            slices = [
                rank
                for rank, other in enumerate(topology.sessions)
                if other.device.name == session.device.name
            ]
            share = topology.request.ratio[topology.sessions.index(session)]
            cache_bytes = int(cache_bytes * share / sum(topology.request.ratio[rank] for rank in slices))
        cpu = self._helper(session, topology.groups)
        if all(node.op == "embed" for node in nodes):
            cpu = None
        return Offload(
            nodes, self._speeds(session, topology.groups), 0, cache_bytes, self._pins(session), cpu
        )

    def _helper(self, session: SessionSpec, groups: Sequence[Sequence[SessionSpec]]) -> Device | None:
        """The CPU, with this worker's part of its cores. Some are left to the front and the GPUs' drivers."""
        here = [other for group in groups for other in group if host_of(other.name) == host_of(session.name)]
        cpu = self._offer.helper(host_of(session.name))
        if cpu is None or any(other.device.kind == "cpu" for other in here):
            return None
        cores = cpu.device.units
        threads = (cores - 2 if cores >= 8 else cores - 1) // len({other.worker for other in here})
        return replace(cpu.device, units=threads) if threads else None

    def _speeds(self, session: SessionSpec, groups: Sequence[Sequence[SessionSpec]]) -> HostSpeeds:
        """The sessions of a group work at once: slices share a link, and all share the host's memory."""
        host = host_of(session.name)
        at_once = [s for group in groups if session in group for s in group if host_of(s.name) == host]
        links = {s.device.name: self._profile.of(s).host_link_bytes_per_second for s in at_once}
        if not self._pins(session):
            links = {name: min(rate, _UNPINNED_BYTES_PER_SECOND) for name, rate in links.items()}
        link = links[session.device.name] / sum(s.device.name == session.device.name for s in at_once)
        cpu, helper = self._offer.helper(host), self._helper(session, groups)
        if cpu is None or helper is None:
            return HostSpeeds(link, 0.0, 0.0)
        speed, part = self._profile.of(cpu).speed, helper.units / cpu.device.units
        memory = speed.bytes_per_second
        busy = min(sum(links.values()), max(memory, *links.values()))
        # On an H100's host, the CPU loses about half of what the link draws.
        left = max(memory - busy / 2, memory / 3) / len(at_once)
        return HostSpeeds(
            link * busy / sum(links.values()), min(left, 1.5 * part * memory), part * speed.flops_per_second
        )


def can_offload(session: SessionSpec) -> bool:
    """Unified memory is the host's already."""
    device = session.device
    return (
        device.kind == "gpu" and device.runs_kernels and device.host_bytes > 0 and not device.unified_memory
    )


def ram_bytes(groups: Sequence[Sequence[SessionSpec]]) -> int:
    """Of all their hosts."""
    return sum({host_of(s.name): s.device.host_bytes for group in groups for s in group}.values())


def _held_bytes(tasks: Sequence[Task], rank: int) -> int:
    sizes = [matrix_bytes(task, rank) for task in tasks]
    # The nodes of an embedding's bundle all read one table.
    return max(sizes) if tasks[0].node.op == "embed" else sum(sizes)


def size_of(bundle: Bundle) -> int:
    if bundle[0].op == "embed":
        return bundle[0].held[0].size_bytes
    return sum(value.size_bytes for node in bundle for value in node.held if isinstance(value.source, Matrix))


def summed(speeds: Sequence[HostSpeeds]) -> HostSpeeds:
    return HostSpeeds(*map(sum, zip(*(vars(each).values() for each in speeds), strict=True)))


def with_experts(
    traffic: HostTraffic, layers: Sequence[Bundle], size_bytes: float, cache_bytes: int | None
) -> HostTraffic:
    if not layers:
        return traffic
    node = layers[0][0]
    limit = traffic.cache_bytes if cache_bytes is None else cache_bytes
    experts, used = node.held[0].axes[0].size, node.attributes["used"]
    return replace(
        traffic,
        expert_bytes=size_bytes,
        expert_layers=len(layers),
        experts=experts,
        used=used,
        cache_bytes=limit,
    )


def _scattered(layer: int) -> str:
    """A key by which any first so many layers are evenly spread: the number's bits, reversed."""
    return f"{layer:016b}"[::-1]
