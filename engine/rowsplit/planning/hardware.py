"""The speeds that predictions rest on, as data, and typical ones for hardware that nobody has measured."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Literal

from rowsplit.device import Device
from rowsplit.device_spec import host_of
from rowsplit.planning.sessions import SessionSpec
from rowsplit_partition.cost import DeviceSpeed, Link

_RESERVE_BYTES = {"cpu": 384 << 20, "gpu": 640 << 20}
_CORE_BYTES_PER_SECOND = 8e9


@dataclass(frozen=True)
class DeviceProfile:
    """The speed of a device, or of a slice of one, and what a worker on it costs."""

    speed: DeviceSpeed
    reserve_bytes: int
    """What a worker's process and driver take of the device's memory, beyond its buffers."""
    units: int
    """The compute units that have this speed."""
    source: Literal["measured", "rig", "estimate", "usual"] = "usual"
    solo_bytes_per_second: float = 0.0
    """Of a CPU's slice: its reading rate while the other slices wait for their turns."""
    host_link_bytes_per_second: float = 0.0
    """Of a GPU: from pinned host memory."""


@dataclass(frozen=True)
class HardwareProfile:
    """What is known of devices and the links between them. Typical values stand in for the rest."""

    devices: Mapping[str, DeviceProfile] = field(default_factory=dict)
    """By the name of a session, or of a whole device, whose slices each get their part of its speed."""
    links: tuple[tuple[frozenset[str], Link], ...] = ()
    """Each joins every pair of the devices that it names. The first that applies counts."""

    def of(self, session: SessionSpec) -> DeviceProfile:
        device = session.device
        found = self.devices.get(session.name) or self.devices.get(device.name) or typical_profile(device)
        speed, part = found.speed, device.units / found.units
        speed = DeviceSpeed(
            speed.bytes_per_second * part, speed.flops_per_second * part, speed.kernel_seconds
        )
        solo = found.solo_bytes_per_second
        if device.kind == "cpu" and part < 1:
            # It takes only a few cores to use all of the memory's bandwidth.
            by_cores = min(found.speed.bytes_per_second, _CORE_BYTES_PER_SECOND * device.units)
            solo = max(by_cores, speed.bytes_per_second)
            if session.name == device.name:
                # No slice, but a whole CPU that leaves some cores idle.
                speed = replace(speed, bytes_per_second=solo)
        return replace(found, speed=speed, units=device.units, solo_bytes_per_second=solo)

    def speeds(self, groups: Sequence[Sequence[SessionSpec]]) -> dict[str, DeviceSpeed]:
        """Of each session, given that the sessions of a group read memory at once and groups take turns."""
        slices = Counter(session.device.name for group in groups for session in group)
        found = {}
        for group in groups:
            rates = {}
            for session in group:
                profile, device = self.of(session), session.device
                rate, at_once = (
                    profile.speed.bytes_per_second,
                    sum(s.device.name == device.name for s in group),
                )
                # Waiting slices spin, so one whose turn it is may even be slower than when all work at once.
                takes_turns = at_once < slices[device.name] and profile.solo_bytes_per_second
                most = rate * slices[device.name] / at_once
                rates[session] = min(profile.solo_bytes_per_second, most) if takes_turns else rate
            for session, rate in rates.items():
                device = session.device
                cores = device.units if device.kind == "cpu" and device.runs_kernels else 0
                rate *= _part_of_shared_bandwidth(device, rates)
                found[session.name] = replace(self.of(session).speed, bytes_per_second=rate, cores=cores)
        return found

    def link(self, sessions: Sequence[SessionSpec]) -> Link:
        """An exchange among these sessions is as slow as their worst pair."""
        devices = list({session.device.name: session.device for session in sessions}.values())
        pairs = list(combinations(devices, 2)) or [(devices[0], devices[0])]
        links = [self.between(a.name, b.name) or typical_link((a, b), "arena") for a, b in pairs]
        hosts = {host_of(device.name) for device in devices}
        sends_halves = len(hosts) == 1 and all(
            device.kind == "gpu" and device.can_fence for device in devices
        )
        latency, rate = (
            max(link.latency_seconds for link in links),
            min(link.bytes_per_second for link in links),
        )
        return Link(latency, rate, sends_halves, is_shared=len(devices) == 1 and devices[0].kind == "gpu")

    def between(self, one: str, other: str) -> Link | None:
        return next((link for ends, link in self.links if {one, other} <= ends), None)


def _part_of_shared_bandwidth(device: Device, rates: Mapping[SessionSpec, float]) -> float:
    """A CPU and a GPU with unified memory together read no faster than the faster of them does alone."""
    sharing: dict[str, float] = {}
    for session, rate in rates.items():
        other = session.device
        if host_of(other.name) == host_of(device.name) and (other.kind == "cpu" or other.unified_memory):
            sharing[other.name] = sharing.get(other.name, 0.0) + rate
    return max(sharing.values()) / sum(sharing.values()) if device.name in sharing else 1.0


def typical_profile(device: Device) -> DeviceProfile:
    units = device.units
    if not device.runs_kernels:
        speed = DeviceSpeed(1e8, 1e10, 1e-4)
    elif device.kind == "cpu":
        speed = DeviceSpeed(
            min(_CORE_BYTES_PER_SECOND * units, 8e10), 6e10 * units, 3e-6 if units == 1 else 2e-5
        )
    else:
        rate, flops = (2.2e10, 2.5e12) if device.sm in (80, 90) else (8e9, 8e11) if device.sm else (5e9, 1e11)
        speed = DeviceSpeed(rate * units, flops * units, 3e-6 if device.has_graphs else 6e-6)
    # PCIe 5 and PCIe 4, with 16 lanes.
    host_link = 0.0 if device.kind == "cpu" else 5e10 if device.sm >= 90 else 2.4e10
    return DeviceProfile(speed, _RESERVE_BYTES[device.kind], units, host_link_bytes_per_second=host_link)


def typical_link(devices: Sequence[Device], transport: str) -> Link:
    if len({host_of(device.name) for device in devices}) > 1:
        return Link(1.5e-4, 1.1e9)
    if transport != "arena":
        return Link(1e-4, 5e9)
    if len({device.name for device in devices}) == 1:
        return Link(4e-6, 1e11 if devices[0].kind == "gpu" else 2e10)
    return Link(1e-5 if all(device.kind == "gpu" for device in devices) else 6e-5, 1e10)
