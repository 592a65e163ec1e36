"""The graph that the planner cuts.

Axes have names and nothing reshapes them, so a cut cannot fall inside a head. An activation has one row
per token; that flat token axis is implicit, and only the first of its named axes is ever cut.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from math import prod
from typing import Any


class PlanError(ValueError):
    """A graph, a request or a plan that breaks a rule."""


@dataclass(frozen=True)
class Axis:
    """A named dimension of a value."""

    name: str
    size: int
    follows: "Axis | None" = None
    """A finer axis whose cut this one covers, as each KV head serves a run of query heads."""

    @property
    def root(self) -> "Axis":
        return self.follows or self

    @cached_property
    def root_key(self) -> tuple[str, int]:
        """Equal for axes that have one root, and quicker to look up than the root itself."""
        return self.root.name, self.root.size

    @cached_property
    def fan_out(self) -> int:
        """Units of the root axis per unit of this one."""
        return self.root.size // self.size


class ValueKind(Enum):
    """Whether a value is made in each step, loaded once, or kept between steps."""

    ACTIVATION = "activation"
    WEIGHT = "weight"
    STATE = "state"
    """What a layer keeps between steps. It stays where it is written, so it never moves."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph."""

    name: str
    axes: tuple[Axis, ...]
    size_bytes: int
    """All of a weight; one token's worth of an activation or of state."""
    kind: ValueKind = ValueKind.ACTIVATION
    source: Any = None
    """Whatever the engine needs in order to fill it."""

    @cached_property
    def width(self) -> int:
        return prod(axis.size for axis in self.axes)

    def axis_under(self, cut: Axis | None) -> Axis | None:
        """This value's axis that a cut of `cut` divides."""
        return None if cut is None else self._cuttable.get(cut.root_key)

    @cached_property
    def _cuttable(self) -> dict[tuple[str, int], Axis]:
        """By their roots. Of two with one root, the first counts."""
        axes = self.axes if self.kind is ValueKind.WEIGHT else self.axes[:1]
        return {axis.root_key: axis for axis in reversed(axes)}


@dataclass(frozen=True)
class Signature:
    """How an op may be cut. Every axis that is not named here stays whole."""

    free: Axis | None = None
    """A cut here gives each session its own part of the output."""
    free_granule: int = 1
    summed: Axis | None = None
    """A cut here gives each session an addend of the whole output."""
    summed_granule: int = 1
    alone: str | None = None
    """Why the op must run on one session, if it must."""
    shares: tuple[float, ...] = ()
    """If given, the cut is fixed. It has the part of the work for each active session of the group, and
    `free` has one unit for each part that is not 0."""


@dataclass(frozen=True, eq=False)
class Node:
    """One op, applied to its inputs."""

    op: str
    inputs: tuple[Value, ...]
    output: Value
    signature: Signature
    layer: int
    """-1 before the first layer, and the layer count after the last."""
    section: str
    """The op batch that it belongs to. Sections are submitted one by one, and a step may skip later ones."""
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def held(self) -> tuple[Value, ...]:
        """The weights and state that a session must hold in order to run it."""
        return tuple(value for value in self.inputs if value.kind is not ValueKind.ACTIVATION)


@dataclass(frozen=True)
class Graph:
    """A model's step, with no word of devices."""

    nodes: tuple[Node, ...]
    """In an order in which they can run. An activation that no earlier node makes is given everywhere."""
    layers: int
    outputs: tuple[Value, ...]
    """Gathered on the lead session, where the host reads them."""
    carried: tuple[Value, ...] = ()
    """Made late in one step and read early in the next."""

    @cached_property
    def read_whole(self) -> frozenset[Value]:
        """The values that some op uses otherwise than to multiply them by a matrix."""
        return frozenset(
            value for node in self.nodes if node.signature.summed is None for value in node.inputs
        )

    @cached_property
    def uncut_readers(self) -> dict[Value, list[Node]]:
        """The nodes that read a value and that no split cuts, such as norms."""
        found: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs if node.signature.summed is node.signature.free is None else ():
                found.setdefault(value, []).append(node)
        return found

    @cached_property
    def layer_bytes(self) -> dict[int, int]:
        return weight_bytes_by_layer(self.nodes)


def weight_bytes_by_layer(nodes: Iterable[Node]) -> dict[int, int]:
    """A weight that several of a layer's nodes hold counts once."""
    weights: dict[int, set[Value]] = {}
    for node in nodes:
        weights.setdefault(node.layer, set()).update(v for v in node.held if v.kind is ValueKind.WEIGHT)
    return {layer: sum(value.size_bytes for value in own) for layer, own in weights.items()}
