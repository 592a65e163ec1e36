"""From a model and the options to one Program per session. It reads no weight and opens no device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rowsplit.drivers.discovery import Survey, survey
from rowsplit.errors import InputError
from rowsplit.lower.exchanges import Transport
from rowsplit.lower.programs import Lowering
from rowsplit.models.table import Model
from rowsplit.ops.common.tables import PAGE_TOKENS
from rowsplit.options import Options
from rowsplit.session.deployment import Lowered
from rowsplit.session.seats import Seat, choose_transport, seat_sessions
from rowsplit.spec import Spec
from rowsplit.step import Limits
from rowsplit_partition.plan import Mode, Plan, Request
from rowsplit_partition.planner import make_plan
from rowsplit_partition.verifier import verify

DEFAULT_CONTEXT = 8192
STEP_TOKENS = 512


@dataclass(frozen=True)
class Arrangement:
    """Who takes part, and how they share the model."""

    seats: tuple[Seat, ...]
    request: Request
    mode: str
    transport: Transport


@dataclass(frozen=True)
class Blueprint:
    arrangement: Arrangement
    plan: Plan
    limits: Limits

    @cached_property
    def lowered(self) -> Lowered:
        devices = [seat.device for seat in self.arrangement.seats]
        lowering = Lowering(self.plan, devices, self.limits, self.arrangement.transport)
        return Lowered([lowering.program(rank) for rank in range(len(devices))], devices, lowering.fences)


def find_devices(options: Options) -> Survey:
    """Only the kinds of device that the options could use."""
    kinds = {name[:3] for group in options.spec or [("cpu", "gpu")] for name in group}
    return survey(options.driver, cpus="cpu" in kinds, gpus="gpu" in kinds)


def arrange(options: Options, found: Survey, without: Collection[str] = ()) -> Arrangement:
    """`without` names sessions to leave out."""
    spec = options.spec or _default_spec(found)
    seats = seat_sessions(spec, found)
    shares = options.shares or [float(seat.device.units if _alike(seats) else 1) for seat in seats]
    if len(shares) != len(seats):
        raise InputError(
            f"--ratio has {len(shares)} numbers for {len(seats)} sessions; name them with --devices."
        )
    group_numbers = [number for number, group in enumerate(spec) for _ in group]
    kept = [rank for rank, seat in enumerate(seats) if seat.name not in without]
    if not any(shares[rank] for rank in kept):
        raise InputError(f"No session with a share of the model is left without {', '.join(without)}.")

    groups: dict[int, list[int]] = {}
    for rank, before in enumerate(kept):
        groups.setdefault(rank if options.split == "layer" else group_numbers[before], []).append(rank)
    mode = Mode.TENSOR if options.split == "tensor" else Mode.ROW
    request = Request(tuple(map(tuple, groups.values())), tuple(shares[rank] for rank in kept), mode)
    name = (
        "layer"
        if len(groups) == len(kept) > 1
        else f"{mode.value} and layer"
        if len(groups) > 1
        else mode.value
    )
    seats = [seats[rank] for rank in kept]
    return Arrangement(tuple(seats), request, name, choose_transport(seats, options.transport))


def draft(model: Model, options: Options, arrangement: Arrangement) -> Blueprint:
    plan = make_plan(model.graph, arrangement.request)
    verify(plan)
    context = options.context or min(model.trained_context, options.kv_tokens or DEFAULT_CONTEXT)
    pages = -(-(options.kv_tokens or context) // PAGE_TOKENS)
    step_tokens = max(options.step_tokens or STEP_TOKENS, 1)
    limits = model.limits(context, pages, step_tokens, min(options.streams, step_tokens))
    blueprint = Blueprint(arrangement, plan, limits)
    _check_fit(blueprint, options.memory_caps)
    return blueprint


def _alike(seats: Sequence[Seat]) -> bool:
    return len({seat.device.label for seat in seats}) == 1


def _default_spec(found: Survey) -> Spec:
    if not found.devices:
        raise InputError(" ".join(("This machine has no usable device.", *found.problems)))
    return ((found.devices[0].name,),)


def _check_fit(blueprint: Blueprint, caps: Sequence[int] | Mapping[str, int]) -> None:
    seats = blueprint.arrangement.seats
    needs = [
        program.size_bytes("weight", "kv", "scratch", "counter") for program in blueprint.lowered.programs
    ]
    limits = []
    for device in {seat.device.name: seat.device for seat in seats}.values():
        cap = caps.get(device.name, device.memory_bytes) if isinstance(caps, Mapping) else device.memory_bytes
        need = sum(size for size, seat in zip(needs, seats, strict=True) if seat.device.name == device.name)
        limits.append((device.name, need, min(cap, device.memory_bytes)))
    if not isinstance(caps, Mapping) and caps:
        limits += zip((seat.name for seat in seats), needs, list(caps) * len(seats), strict=False)
    for name, need, cap in limits:
        if need > cap:
            raise InputError(
                f"The model needs {need / 2**30:.2f} GiB on {name}, which has {cap / 2**30:.2f} GiB; "
                "lower --context, or add a device."
            )
