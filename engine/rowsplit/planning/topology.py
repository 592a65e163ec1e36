"""Who takes part and how they share the model, exactly as the options say, before anything is chosen."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rowsplit.device import Survey
from rowsplit.device_spec import Spec
from rowsplit.errors import InputError
from rowsplit.lower.exchanges import Transport
from rowsplit.lower.offload.spec import Offload
from rowsplit.options import Options, counted
from rowsplit.planning.sessions import SessionSpec, are_alike, choose_transport, session_specs
from rowsplit_partition.plan import Mode, PlanRequest

STEP_TOKENS = 512


@dataclass(frozen=True)
class Topology:
    """The sessions of a run, their groups and ratio, and the transport between them."""

    sessions: tuple[SessionSpec, ...]
    request: PlanRequest
    transport: Transport
    caps: Mapping[str, int] = field(default_factory=dict)
    """From `--memory`, by the name of a session or of a device."""
    offloads: Mapping[int, Offload] = field(default_factory=dict)
    """The ranks that keep weights in host memory."""
    step_tokens: int = STEP_TOKENS
    """The most tokens in a step, unless the options say."""

    @property
    def mode(self) -> str:
        groups = self.request.groups
        if len(groups) == 1:
            return self.request.mode.value
        return "layer" if len(groups) == len(self.sessions) else f"{self.request.mode.value} and layer"

    @property
    def groups(self) -> list[list[SessionSpec]]:
        return [[self.sessions[rank] for rank in group] for group in self.request.groups]

    @property
    def spec(self) -> str:
        """The sessions, in the order in which a token passes them."""
        return ",".join("+".join(session.name for session in group) for group in self.groups)


def build_topology(options: Options, found: Survey, without: Collection[str] = ()) -> Topology:
    """`without` names sessions to leave out."""
    spec = options.spec or _default_spec(options, found, without)
    sessions = session_specs(spec, _with_lost(found, without))
    alike = are_alike(sessions)
    shares = options.shares or [float(session.device.units if alike else 1) for session in sessions]
    if len(shares) != len(sessions):
        raise InputError(
            f"--ratio has {counted(len(shares), 'number')} for {_listed(sessions)}; "
            "name a session for each with --devices."
        )
    group_numbers = [number for number, group in enumerate(spec) for _ in group]
    kept = [rank for rank, session in enumerate(sessions) if session.name not in without]
    if not any(shares[rank] for rank in kept):
        raise InputError(f"No session with a share of the model is left without {', '.join(without)}.")

    groups: dict[int, list[int]] = {}
    for rank, before in enumerate(kept):
        groups.setdefault(rank if options.split == "layer" else group_numbers[before], []).append(rank)
    mode = Mode.TENSOR if options.split == "tensor" else Mode.ROW
    request = PlanRequest(tuple(map(tuple, groups.values())), tuple(shares[rank] for rank in kept), mode)
    caps = _caps(options, sessions, found)
    sessions = [sessions[rank] for rank in kept]
    return Topology(tuple(sessions), request, choose_transport(sessions, options.transport), caps)


def _with_lost(found: Survey, without: Collection[str]) -> Survey:
    """A device that is left out may be gone, with its host. A stand-in keeps its place in the options."""
    lost = {name.rpartition(".")[0] if name.rpartition(".")[2].isdigit() else name for name in without}
    lost -= {device.name for device in found.devices}
    stand_ins = (replace(device, name=name) for device in found.devices[:1] for name in sorted(lost))
    return replace(found, devices=(*found.devices, *stand_ins))


def _default_spec(options: Options, found: Survey, without: Collection[str]) -> Spec:
    """The GPUs, if there are any; and the CPU too if the ratio has a number for it."""
    found.require_device()
    gpus = [device.name for device in found.devices if device.kind == "gpu"]
    everything = set(gpus) <= set(without) or len(options.shares or ()) == len(found.devices)
    return (tuple(device.name for device in found.devices) if everything else tuple(gpus),)


def _caps(options: Options, sessions: Sequence[SessionSpec], found: Survey) -> dict[str, int]:
    caps, names = options.memory_caps, [session.name for session in sessions]
    present = [device.name for device in found.devices]
    if isinstance(caps, Mapping):
        known = dict.fromkeys(names + present)
        for name in caps:
            if name not in known:
                raise InputError(f"--memory names {name!r:.40}; it takes any of {', '.join(known)}.")
        return dict(caps)
    if options.spec is None and len(caps) in (1, len(present)):
        names = present
    if len(caps) not in (0, 1, len(names)):
        raise InputError(
            f"--memory has {len(caps)} sizes for {_listed(sessions)}; give one, or one for each."
        )
    return dict(zip(names, list(caps) * len(names), strict=False))


def _listed(sessions: Sequence[SessionSpec]) -> str:
    return f"{len(sessions)} sessions" if len(sessions) > 1 else f"the one session {sessions[0].name}"
