"""Predicts how long a plan's step takes, by keeping a clock for each rank.

A task costs its launches, and then the longer of its reading and its arithmetic. A transfer starts when
the last member arrives. The caller says what each node's work is, so no op is known here.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from operator import add

from rowsplit_partition.graph import Graph, Node
from rowsplit_partition.placement import Collective
from rowsplit_partition.plan import Mode, Plan, Task, Transfer

_FEW_ROWS = 8
_HALVED_SLOWDOWN, _NOT_HIDDEN = 1.2, 0.25
"""Of a step in halves, as timed on slices of an H200: how much longer its arithmetic takes, and the part of
the shorter of the arithmetic and the exchange that the longer does not hide."""


@dataclass(frozen=True)
class DeviceSpeed:
    """How fast one session reads weights, multiplies and launches."""

    bytes_per_second: float
    flops_per_second: float
    kernel_seconds: float
    """What one more small kernel adds to a chain."""
    cores: int = 0
    """Of a CPU, whose cores each take whole tiles of a matrix at their part of the rate. 0 for a GPU."""


@dataclass(frozen=True)
class Link:
    """What an exchange between some sessions costs."""

    latency_seconds: float
    """Of one exchange of a few bytes, with its fence."""
    bytes_per_second: float
    sends_halves: bool = False
    """Whether a prefill's addends, and values that are only multiplied by matrices, cross in 16 bits;
    and values that those matmuls norm first, in 20."""
    is_shared: bool = False
    """Whether all members use one link, as slices of a GPU do. Its rate is then an all-gather's."""
    halves_above: int = 0
    """If not 0, a step of more rows runs as two halves, of which one computes while the other exchanges."""


@dataclass(frozen=True)
class Work:
    """What a whole node reads, computes and launches in one step."""

    read_bytes: float
    flops: float
    kernels: int
    tiles: int = 0
    """The pieces that a matrix's rows can be divided into; 0 where that does not limit a CPU."""
    input_bytes: float = 0.0
    """What each core reads, however few tiles it has."""
    packed_bytes: float = 0.0
    """Of a matmul of many rows: the traffic of preparing its input, which a cut by rows does not divide."""
    output_bytes: float = 0.0
    """Of such a matmul: its result, which a cut by columns does not divide."""


@dataclass(frozen=True)
class StepCost:
    """The predicted time and traffic of one step."""

    seconds: float
    busiest_seconds: float
    """The work and exchanges of the busiest rank, which bound the rate of steps that overlap."""
    exchanges: int
    exchanged_bytes: int
    read_bytes: float


def step_cost(
    plan: Plan,
    work: Callable[[Node], Work],
    rows: Mapping[str, int],
    speeds: Sequence[DeviceSpeed],
    link: Callable[[tuple[int, ...]], Link],
    repeats: Mapping[int, int] | None = None,
) -> StepCost:
    """`rows` are each section's, `link` joins the given ranks, and a layer counts `repeats` times."""
    clocks, busy = [0.0] * len(speeds), [0.0] * len(speeds)
    exchanges, exchanged_bytes, read_bytes = 0, 0, 0.0
    waiting: list[Transfer] = []
    # Layers repeat, so most tasks are like an earlier one. Between transfers they are only counted.
    known: dict[Hashable, tuple[dict[int, float], float]] = {}
    counts: dict[Hashable, int] = {}

    def run_tasks() -> list[float]:
        """Gives the seconds that they took each rank."""
        nonlocal read_bytes
        spent = [0.0] * len(speeds)
        for key, times in counts.items():
            by_rank, size_bytes = known[key]
            for rank, seconds in by_rank.items():
                spent[rank] += times * seconds
            read_bytes += times * size_bytes
        counts.clear()
        clocks[:], busy[:] = map(add, clocks, spent), map(add, busy, spent)
        return spent

    def exchange(times: int) -> None:
        nonlocal exchanges, exchanged_bytes
        spent = run_tasks()
        for transfer in waiting:
            joined, count = link(transfer.members), rows[transfer.section]
            received = transfer.received_bytes
            if count > _FEW_ROWS:
                share = _share_that_crosses(plan, transfer, joined, work)
                received = [int(size * share) for size in received]
            seconds = times * (joined.latency_seconds + count * max(received) / joined.bytes_per_second)
            if 0 < joined.halves_above < count and transfer.receivers == tuple(transfer.pieces):
                seconds = _beyond_arithmetic(seconds, max(spent[rank] for rank in transfer.members))
                spent = [0.0] * len(speeds)
            end = max([clocks[rank] for rank in transfer.members]) + seconds
            for rank in transfer.members:
                clocks[rank], busy[rank] = end, busy[rank] + seconds
            exchanges += times
            exchanged_bytes += times * count * sum(received)
        waiting.clear()

    for step in plan.steps:
        if not isinstance(step, Task):
            waiting += [step] if rows[step.section] else []
            continue
        times, whole = 1 if repeats is None else repeats.get(step.node.layer, 0), work(step.node)
        if waiting:
            exchange(times)
        if times and (whole.kernels or whole.read_bytes):
            key = whole, step.shares, step.partial
            if key not in known:
                known[key] = _task_cost(step, whole, speeds)
            counts[key] = counts.get(key, 0) + times
    exchange(1)
    return StepCost(max(clocks), max(busy), exchanges, exchanged_bytes, read_bytes)


def _beyond_arithmetic(link_seconds: float, arithmetic_seconds: float) -> float:
    """What an exchange adds to the arithmetic before it, in a step that runs as two halves."""
    shorter, longer = sorted((link_seconds, _HALVED_SLOWDOWN * arithmetic_seconds))
    return longer + _NOT_HIDDEN * shorter - arithmetic_seconds


def _task_cost(task: Task, whole: Work, speeds: Sequence[DeviceSpeed]) -> tuple[dict[int, float], float]:
    """Each rank's seconds, and the bytes that all of them read."""
    found = {}
    for rank, part in task.shares:
        speed = speeds[rank]
        longer = max(whole.read_bytes / speed.bytes_per_second, whole.flops / speed.flops_per_second)
        own = max(part * longer, _slowest_core_seconds(whole, speed, part, task.partial))
        # A GPU's FLOP/s include its own part of this traffic, and the rest comes on top.
        undivided = 0.0 if speed.cores else whole.output_bytes if task.partial else whole.packed_bytes
        own += (1 - part) * undivided / speed.bytes_per_second
        found[rank] = whole.kernels * speed.kernel_seconds + own
    return found, whole.read_bytes * sum(part for _, part in task.shares)


def _slowest_core_seconds(whole: Work, speed: DeviceSpeed, part: float, by_columns: bool) -> float:
    """A sliver of a matrix cannot keep every core busy, and each core still reads all of the input."""
    if not whole.tiles or not speed.cores:
        return 0.0
    tiles = whole.tiles if by_columns else ceil(whole.tiles * part)
    own_bytes = ceil(tiles / speed.cores) * part * whole.read_bytes / tiles
    return (
        (own_bytes + whole.input_bytes * (part if by_columns else 1)) * speed.cores / speed.bytes_per_second
    )


def representative_layers(graph: Graph, structure: Mapping[Node, Hashable]) -> tuple[Graph, dict[int, int]]:
    """A graph with one layer of each kind, which is quick to plan, and the layer that stands for each.

    Layers are of one kind if `structure` is equal for their nodes.
    """
    nodes: dict[int, list[Hashable]] = {}
    for node in graph.nodes:
        nodes.setdefault(node.layer, []).append(structure[node])
    first: dict[tuple[Hashable, ...], int] = {}
    # The first layer stands for no other, since its input does not come from a layer.
    stand_ins = {layer: first.setdefault((layer == 0, *kind), layer) for layer, kind in nodes.items()}
    # The layer before each is kept too, so that its input arrives cut as it really is.
    kept = {layer - back for layer in first.values() for back in (0, 1)}
    return replace(graph, nodes=tuple(node for node in graph.nodes if node.layer in kept)), stand_ins


def _share_that_crosses(plan: Plan, transfer: Transfer, link: Link, work: Callable[[Node], Work]) -> float:
    """In a large step, where an allreduce is a reduce-scatter and an all-gather."""
    if transfer.collective is Collective.ALLREDUCE:
        in_halves = link.sends_halves and plan.request.mode is Mode.TENSOR
        ranks = len(transfer.pieces)
        # For each byte that it receives, a member sends more than in an all-gather, and that takes time too.
        crowding = (3 * ranks - 2) / (2 * ranks) if link.is_shared else 1.0
        return min(1.0, 2 / ranks) * crowding * (0.5 if in_halves else 1.0)
    graph = plan.graph
    if not link.sends_halves or transfer.value not in graph.read_whole:
        return 0.5 if link.sends_halves else 1.0
    # A norm that has no kernel of its own is a part of the matmuls that read it.
    readers = graph.uncut_readers.get(transfer.value, ())
    is_fused = all(not work(node).kernels and node.output not in graph.read_whole for node in readers)
    return 20 / 32 if readers and is_fused and transfer.receivers == tuple(transfer.pieces) else 1.0
