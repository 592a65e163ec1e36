"""How steps flow through the sessions: even work for like layer groups, a batch for each, short chunks."""

from collections.abc import Mapping
from dataclasses import replace

from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.prediction import Predictor
from rowsplit.planning.sessions import are_alike
from rowsplit.planning.topology import Topology
from rowsplit_partition.graph import Graph, ValueKind

_LEAST_IDLE_PART = 0.1
_HEADROOM = 1.1
_BALANCE_SLACK = 0.55
"""One more batch can lose where reading weights bounds a step, and gain where the work for each stream
does. With two groups the two are even where the busier has 70% of the work."""
_CPU_CHUNK_TOKENS_A_CORE, _LEAST_CPU_CHUNK = 16, 128


def evened(topology: Topology, graph: Graph, capacities: Mapping[str, float]) -> Topology:
    """A ratio counts bytes, but the embedding table is no work, so the first group takes that on top."""
    request, sessions = topology.request, topology.sessions
    groups = [active for group in request.groups if (active := request.active(group))]
    if len(groups) == 1 or not are_alike(sessions):
        return topology
    weights = {value for node in graph.nodes for value in node.held if value.kind is ValueKind.WEIGHT}
    tables = (node.held[0] for node in graph.nodes if node.op == "embed" and node.layer < 0)
    idle = sum(table.size_bytes for table in tables) / sum(value.size_bytes for value in weights)
    first = sum(request.ratio[rank] for rank in groups[0])
    ratio = tuple(
        share * ((1 - idle) / sum(request.ratio) + idle / first * (rank in groups[0]))
        for rank, share in enumerate(request.ratio)
    )
    has_room = all(_HEADROOM * ratio[rank] <= capacities[sessions[rank].name] for rank in groups[0])
    return (
        replace(topology, request=replace(request, ratio=ratio))
        if has_room and idle >= _LEAST_IDLE_PART
        else topology
    )


def decode_batches(fit: MemoryFit) -> int:
    """Each batch reads the weights again, so there are only as many as the busiest group has time for."""
    request = fit.plan.request
    last = next(group for group in request.groups if fit.plan.lead in group)
    # A head needs the sampled tokens on all its sessions, and they go there along with the first group's.
    if (groups := len(request.groups)) == 1 or (fit.model.head and len(request.active(last)) > 1):
        return 1
    step = Predictor(fit).decode_step
    return min(groups, int(step.seconds / step.busiest_seconds + _BALANCE_SLACK))


def prompt_chunk(fit: MemoryFit) -> int:
    """A CPU reaches its full speed on a dense model long before a step is full. 0 where that is not so."""
    sessions = fit.topology.sessions
    is_dense = all(node.op != "experts" for node in fit.model.graph.nodes)
    if fit.options.step_tokens or not is_dense or any(session.device.kind != "cpu" for session in sessions):
        return 0
    cores = max(sum(session.device.units for session in group) for group in fit.topology.groups)
    return max(_LEAST_CPU_CHUNK, _CPU_CHUNK_TOKENS_A_CORE * cores)
