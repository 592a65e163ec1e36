"""Chooses each token's experts from the router's logits, and weighs them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from rowsplit.ops.common.builder import Builder
from rowsplit.ops.common.launch_context import SCALAR, LaunchContext, kernel, pitch
from rowsplit.ops.common.op import Call, Floats, Op
from rowsplit.ops.glu import sigmoid
from rowsplit.program import Launch
from rowsplit_partition.graph import Axis, Signature, Value
from rowsplit_partition.plan import Task

RouterFunction = Literal["softmax", "sigmoid", "sqrt_softplus"]

_OPTIONAL = ("scales", "bias", "ids", "table")


@dataclass(frozen=True)
class RouterConfig:
    """How a router's logits become experts and weights."""

    used: int
    function: RouterFunction = "softmax"
    """What makes the experts' weights of their logits. A softmax is over all experts."""
    normalized: bool = True
    """Whether the chosen experts' weights are scaled to add up to one."""
    factor: float = 1.0
    groups: int = 1
    used_groups: int = 1
    """The experts come from this many of the `groups` equal runs of them. A run is ranked by its best
    expert, or without a softmax by the sum of its best two."""


def route(
    builder: Builder,
    logits: Value,
    config: RouterConfig,
    scales: Value | None = None,
    bias: Value | None = None,
    by_token: tuple[Value, Value] | None = None,
) -> Value:
    """The chosen experts' numbers, best first, and their weights, times each expert's scale if given.

    Without a softmax, `bias` is added to the weights for the choice alone. Or `by_token` makes the choice:
    it is each token's id, and a flat table of the experts for every id.
    """
    axes = (Axis("number_or_weight", 2), Axis("slot", config.used))
    optional = zip(_OPTIONAL, (scales, bias, *(by_token or ())), strict=False)
    given = {name: value for name, value in optional if value}
    inputs = (logits, *given.values())
    return builder.node("route", inputs, axes, Signature(), optional=list(given), **asdict(config))


def _reference(call: Call) -> Floats:
    (logits, *others), config = call.inputs, call.attributes
    given = dict(zip(config["optional"], others, strict=True))
    if is_separate := config["function"] != "softmax":
        weights = sigmoid(logits) if config["function"] == "sigmoid" else np.sqrt(np.logaddexp(logits, 0))
        scores = weights + given.get("bias", 0.0)
    else:
        scores, weights = logits, np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    grouped = scores.reshape(len(logits), config["groups"], logits.shape[1] // config["groups"])
    merits = np.sort(grouped)[..., -1 - is_separate :].sum(axis=2)
    is_used = np.argsort(np.argsort(-merits, kind="stable")) < config["used_groups"]
    scores = np.where(is_used[..., None], grouped, -np.inf).reshape(logits.shape)
    chosen = np.argsort(-scores, kind="stable")[:, : config["used"]]
    if "table" in given:
        listed = given["table"].reshape(-1, config["used"])[given["ids"][:, 0].astype(int)]
        chosen = np.clip(listed, 0, logits.shape[1] - 1).astype(int)
    weights = np.take_along_axis(weights, chosen, axis=1)
    if config["normalized"]:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    weights *= config["factor"] * (given["scales"][chosen] if "scales" in given else 1)
    return np.stack([chosen, weights], axis=1)


def _launches(ctx: LaunchContext, tasks: Sequence[Task]) -> list[Launch]:
    (task,) = tasks
    (logits, *others), output, config = task.node.inputs, task.node.output, task.node.attributes
    given = dict(zip(config["optional"], others, strict=True))
    chosen = kernel(
        "route",
        *(*SCALAR, "route/choose.cl", "route/route.cl"),
        group_size=ctx.device.group_size(128),
        EXPERTS=logits.width,
        **{key.upper(): int(config[key]) for key in ("used", "normalized", "groups", "used_groups")},
        SOFTMAX=int(config["function"] == "softmax"),
        SIGMOID=int(config["function"] == "sigmoid"),
        IDS_PITCH=pitch(given["ids"]) if "ids" in given else 0,
    )
    rows = (ctx.buffer_of[output], pitch(output), ctx.buffer_of[logits], pitch(logits))
    vectors = (ctx.optional(task, given.get(name)) for name in _OPTIONAL)
    factor = float(config["factor"])
    return [ctx.launch(chosen, (ctx.rows,), output.name, *rows, *vectors, factor, *ctx.counts)]


OP = Op(_reference, _launches)
