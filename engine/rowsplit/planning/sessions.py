"""Turns a device spec into sessions: each one's slice of a device, its worker, and their transport."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowsplit.device import NO_SPARE_THREADS, Device, Survey
from rowsplit.device_spec import Spec, host_of, kind_of
from rowsplit.errors import InputError
from rowsplit.lower.exchanges import Transport
from rowsplit.nvidia import DATA_CENTRE

KINDS_SLICED_IN_ONE_WORKER = ("gpu",)
"""Processes take turns on a GPU, where the contexts of one process run side by side."""
_MOST_WHOLE_ROWS = 128
"""Over PCIe, a larger step runs as two halves."""


@dataclass(frozen=True)
class SessionSpec:
    """One session before it starts: its device or slice of one, and the worker that will run it."""

    name: str
    """`cpu0`, or `cpu0.1` for a slice."""
    device: Device
    """With only this slice's `units`."""
    worker: int
    cores: tuple[int, ...] = ()
    """The cores of a CPU slice, numbered from 0 among its host's; none if slices outnumber cores."""
    shares_cores: bool = False
    host_cores: int = 0
    """The number of cores that the slices divided."""


def are_alike(sessions: Sequence[SessionSpec]) -> bool:
    """Whether their devices are all of one model."""
    return len({session.device.label for session in sessions}) == 1


def session_specs(spec: Spec, found: Survey) -> list[SessionSpec]:
    """One for each name, in the spec's order."""
    devices = {device.name: device for device in found.devices}
    names = [name for group in spec for name in group]
    for name in names:
        if name not in devices:
            there = ", ".join(other for other in devices if host_of(other) == host_of(name))
            # Only the kinds of device that the spec names were looked for.
            none = f"no usable {kind_of(name).upper()}; `rowsplit devices` lists what can be named"
            present = f"{host_of(name) or 'this machine'} has {there or none}"
            raise InputError(" ".join((f"There is no device {name}: {present}.", *found.problems)))

    slices, taken = Counter(names), Counter[str]()
    workers: dict[tuple[str, int], int] = {}
    sessions = []
    for name in names:
        device, count, index = devices[name], slices[name], taken[name]
        taken[name] += 1
        worker = workers.setdefault(
            (name, 0 if device.kind in KINDS_SLICED_IN_ONE_WORKER else index), len(workers)
        )
        session = (
            SessionSpec(f"{name}.{index}", device, worker) if count > 1 else SessionSpec(name, device, worker)
        )
        sessions.append(session if count == 1 else _sliced(session, index, count))
    return sessions


def _sliced(session: SessionSpec, index: int, count: int) -> SessionSpec:
    device = session.device
    if device.kind == "cpu":
        cores = range(device.units)
        own = tuple(cores[index * len(cores) // count : (index + 1) * len(cores) // count])
        if count > len(cores):
            return replace(session, device=replace(device, units=1), shares_cores=True)
        return replace(session, device=replace(device, units=len(own)), cores=own, host_cores=len(cores))
    units = device.units // count // 2 * 2
    if device.partitions_units and not units:
        raise InputError(f"{device.name} has {device.units} SMs, too few for {count} slices of two or more.")
    return replace(session, device=replace(device, units=max(units, 1)))


def with_cores_for_drivers(sessions: Sequence[SessionSpec]) -> tuple[SessionSpec, ...]:
    """For sessions that run together: a CPU leaves a core to each GPU of its host, and a large one another.

    A GPU's driver spins while it waits. A CPU's thread that shares its core stalls for a whole time slice,
    and all the others wait for that thread. The further core is the front's.
    """
    found = list(sessions)
    for name in {s.device.name for s in sessions if NO_SPARE_THREADS in s.device.features}:
        ranks = [rank for rank, session in enumerate(sessions) if session.device.name == name]
        gpus = {s.worker for s in sessions if s.device.kind == "gpu" and host_of(s.name) == host_of(name)}
        if not gpus or sessions[ranks[0]].shares_cores:
            continue
        device, cores = sessions[ranks[0]].device, sum(sessions[rank].device.units for rank in ranks)
        # With several GPUs on a small CPU, that CPU's arithmetic is worth more than their waits.
        kept = max(cores - len(gpus) - (cores >= 8), cores // 2, len(ranks))
        features = tuple(feature for feature in device.features if feature != NO_SPARE_THREADS)
        for index, rank in enumerate(ranks):
            session = replace(sessions[rank], device=replace(device, units=kept, features=features))
            if session.cores:
                session = replace(_sliced(session, index, len(ranks)), host_cores=session.host_cores)
            found[rank] = session
    return tuple(found)


def choose_transport(sessions: Sequence[SessionSpec], wanted: str) -> Transport:
    if wanted == "mpi":
        return Transport(
            "mpi", domains=tuple(((rank,), Transport("staged")) for rank in range(len(sessions)))
        )
    hosts: dict[str, list[int]] = {}
    for rank, session in enumerate(sessions):
        hosts.setdefault(host_of(session.name), []).append(rank)
    if len(hosts) == 1:
        return _within_host(sessions, wanted)
    if wanted not in ("auto", "peer", "host"):
        raise InputError(f"The {wanted} transport cannot cross hosts; leave out --transport, or name mpi.")
    domains = []
    for ranks in hosts.values():
        inner = _within_host([sessions[rank] for rank in ranks], wanted)
        # The host's slots cannot be in a GPU's memory, so slices of one use inboxes like separate GPUs.
        domains.append((tuple(ranks), Transport(inner.name, inboxes=inner.inboxes or inner.on_device)))
    return Transport("mpi", domains=tuple(domains))


def _within_host(sessions: Sequence[SessionSpec], wanted: str) -> Transport:
    devices = [session.device for session in sessions]
    unable = next((d for d in devices if not d.can_fence), None)
    if wanted in ("arena", "peer", "host") and unable is not None and len(sessions) > 1:
        raise InputError(
            f"The {wanted} transport needs CUDA or PoCL, and {unable.name} is under "
            f"{unable.runtime or unable.driver}; use --transport staged."
        )
    # A spinning kernel would take its core from the very peer that it waits for; and a watchdog would end
    # one that waits through a CPU's prefill.
    must_not_spin = any(session.shares_cores for session in sessions) or (
        any(device.watchdog for device in devices) and any(device.kind == "cpu" for device in devices)
    )
    if wanted == "staged" or unable is not None or (wanted == "auto" and must_not_spin):
        return Transport("staged")
    halves_above = _MOST_WHOLE_ROWS if all(device.has_graphs for device in devices) else 0
    if wanted == "host":
        return Transport("arena", halves_above=halves_above)
    other = next((device.name for device in devices if not device.has_device_addresses), None)
    if wanted == "peer" and other and len(sessions) > 1:
        raise InputError(f"The peer transport joins GPUs under CUDA, not {other}; use --transport host.")
    if not other and (wanted == "peer" or len({session.worker for session in sessions}) > 1):
        # Halves multiply more slowly than a whole step, which only a slow link makes up for.
        over_pcie = len({d.name for d in devices}) > 1 and any(d.sm not in DATA_CENTRE for d in devices)
        return Transport("arena", inboxes=True, halves_above=halves_above if over_pcie else 0)
    one_device = len({device.name for device in devices}) == 1
    return Transport("arena", near=one_device, on_device=one_device and devices[0].kind == "gpu")
