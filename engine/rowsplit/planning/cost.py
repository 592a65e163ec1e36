"""Predicts a model's steps: the work of each node, from its op's cost, and the time under a request."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from rowsplit.lower.exchanges import Transport
from rowsplit.lower.fuse import Unit
from rowsplit.lower.stripes import striped
from rowsplit.ops.common.builder import BODY, MTP_SECTIONS, Matrix
from rowsplit.ops.common.op import OpCost
from rowsplit.ops.registry import OPS
from rowsplit.planning.sizers import Sizers
from rowsplit.planning.structure import structure_of
from rowsplit.quant.formats import TILE_ROWS
from rowsplit_partition.cost import DeviceSpeed, Link, Work, representative_layers, step_cost
from rowsplit_partition.graph import Graph, Node
from rowsplit_partition.layers import assign_groups
from rowsplit_partition.plan import Mode, Plan, PlanRequest, Task
from rowsplit_partition.planner import make_plan

_TILED = ("matmul", "experts")
PREFILL_TOKENS = 512
DECODE_DEPTH = 64
"""Predictions are for `rowsplit bench` as it runs by default."""
PROMPT_TOKENS, REPLY_TOKENS = 2048, 512
"""The request by which candidates are ranked."""
FREE_LINK = Link(0.0, float("inf"))

_Repeats = tuple[tuple[int, int], ...]
"""Each representative layer, with the number of a group's layers that it stands for."""


@dataclass(frozen=True)
class Pace:
    """Seconds for each token of a reply, and for each token of a prompt."""

    decode: float
    prefill: float

    @property
    def request_seconds(self) -> float:
        return REPLY_TOKENS * self.decode + PROMPT_TOKENS * self.prefill


def cost_of(node: Node, rows: int = 1, depth: int = 0) -> OpCost:
    return OPS[node.op].cost(node, rows, depth)


def matrix_bytes(task: Task, rank: int) -> int:
    """Of the task's matrices, what `rank` holds."""
    matrices = (value for value in task.node.held if isinstance(value.source, Matrix))
    return sum(task.held_bytes(value, rank) for value in matrices) if rank in task.ranges else 0


class CostModel:
    """What the planner works out once for a graph, and uses for every candidate."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._has_experts = any(node.op == "experts" for node in graph.nodes)
        self._sections = {node.section for node in graph.nodes}
        self._plans: dict[PlanRequest, Plan] = {}
        self._whole_plans: dict[PlanRequest, Plan] = {}
        self._works: dict[tuple[int, int], Callable[[Node], Work]] = {}
        # Every context that is tried ranks the same candidates again.
        self._layers, self._group_seconds = cache(self._layers_by_group), cache(self._seconds_on_group)

    def plan(self, request: PlanRequest) -> Plan:
        """Of the whole graph. Several contexts and placements are sized on one plan."""
        if request not in self._whole_plans:
            self._whole_plans[request] = make_plan(striped(self.graph, request), request)
        return self._whole_plans[request]

    @cached_property
    def sizers(self) -> Sizers:
        return Sizers(self.plan, self.structure)

    @cached_property
    def structure(self) -> dict[Node, int]:
        """A number that is equal for nodes that differ only in which weights they hold."""
        numbers: dict[Hashable, int] = {}
        return {node: numbers.setdefault(structure_of(node), len(numbers)) for node in self.graph.nodes}

    @cached_property
    def main_type(self) -> str:
        """The type of most of the weight bytes that a token reads."""
        sizes: dict[str, float] = {}
        for node in self.graph.nodes:
            for name in {v.source.format.name for v in node.held if isinstance(v.source, Matrix)}:
                sizes[name] = sizes.get(name, 0) + cost_of(node).weight_bytes
        return max(sizes, key=sizes.__getitem__)

    @cached_property
    def decode(self) -> Callable[[Node], Work]:
        return self.work(1, DECODE_DEPTH)

    @cached_property
    def prefill(self) -> Callable[[Node], Work]:
        return self.work(PREFILL_TOKENS, PREFILL_TOKENS // 2)

    def rows(self, tokens: int) -> dict[str, int]:
        """The rows of each section, in a step of one sequence with no drafts."""
        return {each: tokens if each == BODY else int(each not in MTP_SECTIONS) for each in self._sections}

    def work(self, tokens: int, depth: int) -> Callable[[Node], Work]:
        """Of a step of one sequence, whose tokens have `depth` tokens before them on average."""
        if (tokens, depth) in self._works:
            return self._works[tokens, depth]
        rows, alike = self.rows(tokens), self._first_alike

        @cache
        def work_of(node: Node) -> Work:
            if not rows[node.section]:
                return Work(0.0, 0.0, 0)
            cost = cost_of(node, rows[node.section], depth)
            # One row's arithmetic is part of the rate at which a device is measured to read weights.
            flops = cost.flops if rows[node.section] > 1 else 0.0
            kernels = int(node in self._launchers or node not in self.structure)
            work = Work(cost.weight_bytes + cost.state_bytes, flops, kernels)
            if node.op not in _TILED:
                return work
            if (count := rows[node.section]) > 1:
                # Fused matmuls share one input, which is read as floats and written again as halves.
                packed_bytes = 1.5 * count * node.inputs[0].size_bytes * kernels
                return replace(work, packed_bytes=packed_bytes, output_bytes=count * node.output.size_bytes)
            tiles = -(-node.output.width // TILE_ROWS)
            return replace(work, tiles=tiles, input_bytes=node.inputs[0].size_bytes)

        return self._works.setdefault((tokens, depth), lambda node: work_of(alike.get(node, node)))

    def as_used(self, link: Link, transport: Transport, *, offloaded: bool) -> Link:
        """The link with the overlap that this model gets. A half would read experts or host memory again."""
        return link if offloaded or self._has_experts else replace(link, halves_above=transport.halves_above)

    def best_pace(self, groups: Sequence[Sequence[DeviceSpeed]]) -> Pace:
        """What these groups cannot beat, however they divide the model. It needs no plan."""
        read_bytes, kernels, flops = self._totals
        speeds = [speed for group in groups for speed in group]
        rate = max(sum(speed.bytes_per_second for speed in group) for group in groups)
        decode = read_bytes / rate + kernels * min(speed.kernel_seconds for speed in speeds)
        return Pace(decode, flops / PREFILL_TOKENS / sum(speed.flops_per_second for speed in speeds))

    def pace(
        self, request: PlanRequest, speeds: Sequence[DeviceSpeed], link: Callable[[tuple[int, ...]], Link]
    ) -> Pace:
        """Each group's layers, a send to the next group, and the token's way back."""
        decode, sending, chunks = 0.0, 0.0, []
        if len(request.groups) > 1:
            joined = link(tuple(range(len(speeds))))
            decode = 2 * len(request.groups) * joined.latency_seconds
            sending = PREFILL_TOKENS * self.graph.nodes[0].output.size_bytes / joined.bytes_per_second
        for group, repeats in self._layers(request).items():
            one, many = self._group_seconds(
                self._one_group([request.ratio[rank] for rank in group], request.mode),
                repeats,
                tuple(speeds[rank] for rank in group),
                link(group) if len(group) > 1 else FREE_LINK,
            )
            decode += one
            chunks.append(many + sending)
        # After a prompt's first chunk, the groups work at once, each on a chunk of its own.
        return Pace(
            decode, (sum(chunks) + (PROMPT_TOKENS / PREFILL_TOKENS - 1) * max(chunks)) / PROMPT_TOKENS
        )

    @cached_property
    def units(self) -> list[Unit]:
        """The fused units of the whole model on one session."""
        steps = self.sizers.fuser(PlanRequest(((0,),), (1.0,))).steps(0, fused=True)
        return [step for step in steps if isinstance(step, Unit)]

    @cached_property
    def _launchers(self) -> set[Node]:
        """One node of each fused unit, which is charged with the unit's launch."""
        units = ([task.node for task in unit.tasks] for unit in self.units)
        return {max(nodes, key=lambda node: sum(v.size_bytes for v in node.held)) for nodes in units}

    @cached_property
    def _first_alike(self) -> dict[Node, Node]:
        """For each node, the first whose work is the same."""
        first: dict[tuple[int, bool], Node] = {}
        return {
            node: first.setdefault((number, node in self._launchers), node)
            for node, number in self.structure.items()
        }

    @cached_property
    def _representatives(self) -> tuple[Graph, dict[int, int]]:
        return representative_layers(self.graph, self.structure)

    @cached_property
    def _totals(self) -> tuple[float, int, float]:
        work, flops = (
            [*map(self.decode, self.graph.nodes)],
            sum(self.prefill(node).flops for node in self.graph.nodes),
        )
        return sum(each.read_bytes for each in work), sum(each.kernels for each in work), flops

    def _layers_by_group(self, request: PlanRequest) -> dict[tuple[int, ...], _Repeats]:
        stand_ins = self._representatives[1]
        layers = dict.fromkeys(stand_ins, request.groups[0])
        if len(request.groups) > 1:
            layers = {node.layer: group for node, group in assign_groups(self.graph, request).items()}
        return {
            group: tuple(Counter(one for layer, one in stand_ins.items() if layers[layer] == group).items())
            for group in filter(request.active, request.groups)
        }

    @staticmethod
    def _one_group(ratio: Sequence[float], mode: Mode) -> PlanRequest:
        shares = tuple(round(share / sum(ratio), 9) for share in ratio)
        return PlanRequest((tuple(range(len(ratio))),), shares, mode if len(ratio) > 1 else Mode.ROW)

    def _seconds_on_group(
        self, request: PlanRequest, repeats: _Repeats, speeds: tuple[DeviceSpeed, ...], link: Link
    ) -> list[float]:
        """Of a token, and of a chunk of a prompt, from a plan of the representative layers."""
        if request not in self._plans:
            self._plans[request] = make_plan(striped(self._representatives[0], request), request)
        plan = self._plans[request]
        return [
            step_cost(plan, work, self.rows(tokens), speeds, lambda _: link, dict(repeats)).seconds
            for work, tokens in ((self.decode, 1), (self.prefill, PREFILL_TOKENS))
        ]
