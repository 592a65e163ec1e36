"""Runs a model with chosen weights in host memory, whatever the planner would do.

Without a GPU under test, the CPU stands in for one: it runs the portable GPU kernels, and has no mailbox.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from unittest.mock import patch

from rowsplit import Engine
from rowsplit.device import Survey
from rowsplit.drivers.discovery import survey
from rowsplit.harness.cases import variants
from rowsplit.lower.offload.expert_cache import expert_layers
from rowsplit.lower.offload.pool import POOL
from rowsplit.lower.offload.spec import HostSpeeds, Offload
from rowsplit.lower.programs import Lowering
from rowsplit.planning import planner
from rowsplit.planning.buffer_sizes import BufferSizes, Sizer
from rowsplit.planning.cost import CostModel
from rowsplit.planning.offload import Movable
from rowsplit.runtime import inventory
from rowsplit.runtime.calibrate import measured_plan

EVEN_SPEEDS = HostSpeeds(1e10, 1e10, 1e13)


@dataclass(frozen=True)
class Placement:
    ops: tuple[str, ...] = ("experts", "matmul", "embed")
    spare_bytes: int = 0
    """Of the pool, beyond what its largest step borrows."""
    slots: int | None = None
    """The most experts of each layer that are cached."""
    pinned: bool = True
    with_cpu: bool = False
    speeds: HostSpeeds = EVEN_SPEEDS
    scattered: bool = False
    """Whether each rank keeps only some of the planner's bundles there, and others than its neighbour."""


class Machine:
    """The GPU under test, or its stand-in, and the CPU."""

    def __init__(self, target):
        self.target = target
        self.programs = []

    @cached_property
    def devices(self):
        found = {device.name: device for device in survey(self.target.driver).devices}
        gpu, cpu = found[self.target.device], found["cpu0"]
        if gpu.kind == "cpu":
            gpu = replace(variants(cpu)["portable"], name="gpu0")
        return gpu, replace(cpu, units=max(cpu.units - 2, 2))

    @contextmanager
    def present(self):
        with (
            patch.object(measured_plan, "find_devices", lambda *_: Survey(self.devices)),
            patch.object(inventory, "find_devices", lambda *_: Survey(self.devices)),
        ):
            yield

    @contextmanager
    def engine(self, model, placement, devices="gpu0", **options):
        def lowering(plan, on, limits, transport, *_):
            if placement is None:
                return Lowering(plan, on, limits, transport)
            return self._lowering(placement, plan, on, limits, transport)

        with (
            self.present(),
            patch.object(planner, "Lowering", lowering),
            Engine(model, devices=devices, driver=self.target.driver, **options) as engine,
        ):
            yield engine

    def _lowering(self, placement, plan, on, limits, transport):
        graph = plan.graph
        ops = set(placement.ops) - (set() if placement.pinned else {"embed"})
        nodes = frozenset(
            n for n in graph.nodes if n.op in ops and (n.layer < graph.layers or n.op != "matmul")
        )
        cpu = self.devices[1] if placement.with_cpu else None
        bare = Offload(nodes, placement.speeds, pinned=placement.pinned, cpu=cpu)
        ranks = range(len(on))
        bares = dict.fromkeys(ranks, bare)
        if placement.scattered:
            movable = Movable(CostModel(graph))
            for rank in ranks:
                bundles = *movable.experts[rank % 2 :: 2], *movable.dense[1 - rank % 2 :: 2]
                bares[rank] = replace(bare, nodes=frozenset(chain(*bundles)))

        def sizes(offloads):
            lowering = Lowering(plan, on, limits, transport, offloads)
            return lowering, [Sizer(lowering, rank, limits, {}).sizes(limits) for rank in ranks]

        offloads = {}
        for rank, size in enumerate(sizes(bares)[1]):
            nodes = bares[rank].nodes
            cache_bytes = None if placement.slots is None else placement.slots * slot_bytes(plan, nodes, rank)
            pool_bytes = size.least_pool_bytes + placement.spare_bytes + (cache_bytes or 0)
            offloads[rank] = replace(bares[rank], pool_bytes=pool_bytes, cache_bytes=cache_bytes)
        lowering, planned = sizes(offloads)
        self.programs = lowering.lowered().programs
        for program, size in zip(self.programs, planned, strict=True):
            assert BufferSizes.of(program, size.least_pool_bytes) == size
            assert (POOL in program.buffers) == (size.pool_bytes > 0)
        return lowering


def slot_bytes(plan, nodes, rank):
    tasks = [t for t in plan.tasks if t.node in nodes and t.node.op == "experts" and rank in t.ranges]
    return sum(layer.slot_bytes for layer in expert_layers(tasks, rank))
