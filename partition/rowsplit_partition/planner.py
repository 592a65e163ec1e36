"""Makes a plan: gives layers to groups, cuts the nodes, and puts a transfer wherever one is needed."""

from collections.abc import Iterable, Mapping
from math import isfinite

from rowsplit_partition.chunks import Range
from rowsplit_partition.graph import Graph, PlanError, Value, ValueKind
from rowsplit_partition.layers import assign_groups
from rowsplit_partition.placement import RESHARDED_BY, Placement, Replicated, held, is_in_place, pieces
from rowsplit_partition.plan import Plan, PlanRequest, Task, Transfer
from rowsplit_partition.policy import choose_tasks


def make_plan(graph: Graph, request: PlanRequest) -> Plan:
    _check(request)
    groups = assign_groups(graph, request)
    lead = max(groups[graph.nodes[-1]], key=lambda rank: request.ratio[rank])
    tasks, notes = choose_tasks(graph, request, groups, lead)
    return Plan(graph, request, with_transfers(graph, request, tasks, lead), lead, tuple(notes))


def with_transfers(
    graph: Graph, request: PlanRequest, tasks: Iterable[Task], lead: int
) -> tuple[Task | Transfer, ...]:
    """The tasks in order, each after the transfers that bring its inputs."""
    steps: list[Task | Transfer] = []
    made: dict[Value, Placement] = {}
    whole_on: dict[Value, set[int]] = {}
    next_step_readers: dict[Value, set[int]] = {value: set() for value in graph.carried}
    group_of = {rank: group for group in request.groups for rank in group}

    def bring(value: Value, needs: Mapping[int, Range], section: str) -> None:
        placement, axis = made[value], value.axes[0]
        if is_in_place(placement, needs):
            return
        lacking = [
            rank
            for rank, part in needs.items()
            if rank not in whole_on[value] and not held(placement, rank, axis).contains(part)
        ]
        if not lacking:
            return
        if whole_on[value]:
            placement = Replicated(tuple(sorted(whole_on[value])))
        # Later readers in the group are served too, since a second transfer would cost more.
        receivers = tuple(lacking) if value in graph.outputs else request.active(group_of[lacking[0]])
        given = pieces(placement, axis)
        members = sorted({rank for party in (*given, *receivers) for rank in group_of[party]})
        steps.append(
            Transfer(RESHARDED_BY[type(placement)], value, given, receivers, tuple(members), section)
        )
        whole_on[value].update(receivers)

    for task in tasks:
        node, output = task.node, task.node.output
        for value in node.inputs:
            if value in made:
                if not whole_on[value].issuperset(task.ranges):
                    bring(value, task.parts(value), node.section)
            elif value.kind is ValueKind.ACTIVATION and value in next_step_readers:
                next_step_readers[value].update(task.ranges)
        steps.append(task)
        made[output], whole_on[output] = task.placement, set()
        if readers := next_step_readers.get(output, set()) | ({lead} if output in graph.outputs else set()):
            bring(output, dict.fromkeys(sorted(readers), Range(0, output.axes[0].size)), node.section)
    return tuple(steps)


def _check(request: PlanRequest) -> None:
    ranks = sorted(rank for group in request.groups for rank in group)
    if ranks != list(range(len(request.ratio))):
        raise PlanError(f"the ratio has {len(request.ratio)} numbers for {len(ranks)} sessions")
    if not all(isfinite(share) and share >= 0 for share in request.ratio) or not any(request.ratio):
        raise PlanError("a ratio takes numbers of zero or more, at least one of them above zero")
    if not all(group in request.groups and request.active(group) for group in set(request.pinned.values())):
        raise PlanError("a node is pinned to ranks that are not a group with a share of the model")
