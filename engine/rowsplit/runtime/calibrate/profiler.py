"""Measures devices and links on request, keeps the results in the cache, and gives them as a profile."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from itertools import combinations, pairwise

from rowsplit.cache import cache_dir
from rowsplit.device_spec import host_of
from rowsplit.drivers.binary_cache import BinaryCache
from rowsplit.errors import PinningError
from rowsplit.options import Options
from rowsplit.planning.hardware import DeviceProfile, HardwareProfile, typical_link, typical_profile
from rowsplit.planning.sessions import SessionSpec, choose_transport
from rowsplit.runtime.calibrate.microbenchmarks import (
    can_measure,
    measure_devices,
    measure_host_link,
    measure_link,
)
from rowsplit_partition.cost import DeviceSpeed, Link

_FORMAT = "measurement 6"
_MOST_DEVICES_PAIRED = 4
"""Among more devices, each is measured against the next and the previous one only."""
_LIFE_SECONDS = 90 * 86400
_BUSY_SECONDS = 3600
"""How long a measurement is trusted, and how long if the machine was busy when it was taken."""


class Profiler:
    """The measurements of some sessions. Like devices share one, and each link has its own."""

    def __init__(
        self,
        sessions: Sequence[SessionSpec],
        options: Options,
        type_name: str,
        progress: Callable[[str], None] | None = None,
        *,
        measuring: bool = True,
        caps: Mapping[str, int] | None = None,
    ) -> None:
        """Reading is measured on weights of `type_name`. Probes keep within the `caps` of `--memory`."""
        self._caps = caps or {}
        self._sessions, self._options, self._type_name = sessions, options, type_name
        self._progress, self._measuring = progress or (lambda _: None), measuring
        self._folder = cache_dir() / "measurements"
        self._cache = BinaryCache(self._folder)
        is_idle = os.getloadavg()[0] < (os.cpu_count() or 1) / 2
        self._life_seconds = _LIFE_SECONDS if is_idle else _BUSY_SECONDS
        self._known: dict[str, list[float] | None] = {}
        self._slices: dict[str, list[SessionSpec]] = {}
        for session in sessions:
            self._slices.setdefault(session.device.name, []).append(session)

    def profile(self) -> HardwareProfile:
        """What has been measured so far, with typical values for the rest."""
        # A link among the slices of one device comes first, or a link to another device would stand for it.
        joins = [(name,) for name, slices in self._slices.items() if len(slices) > 1] + [
            *combinations(self._slices, 2)
        ]
        measured = {
            names: Link(found[0], found[1])
            for names in joins
            if (found := self._recall(self._link(names)[0]))
        }
        links = []
        for names in joins:
            ends = self._link(names)[1]
            link = typical_link(
                [end.device for end in ends], choose_transport(ends, self._options.transport).name
            )
            # Two GPUs that were each measured against others are taken to be as slow as the worst of those.
            others = [
                [measured[pair] for pair in measured if name in pair and len(pair) > 1] for name in names
            ]
            if len(names) > 1 and all(others) and all(end.device.kind == "gpu" for end in ends):
                link = min(others[0] + others[1], key=lambda link: link.bytes_per_second)
            links.append((frozenset(names), measured.get(names, link)))
        return HardwareProfile(
            {session.name: self._device(session) for session in self._sessions}, tuple(links)
        )

    def measure_devices(self, sessions: Sequence[SessionSpec]) -> bool:
        """Those that are not yet known. Says whether there were any."""
        wanted: dict[str, SessionSpec] = {}
        # By name, since a plan's session may have fewer cores than the one that is measured for it.
        offered = {session.name: session for session in self._sessions}
        for session in (offered[each.name] for each in sessions):
            if self._is_wanted(key := self._device_key(session), [session]):
                wanted.setdefault(key, session)
        # One device cannot be probed twice at once, as slices of two sizes would ask.
        turn = {session.device.name: session for session in wanted.values()}
        if not turn:
            return False
        self._progress(f"measuring {', '.join(turn)}, once")
        devices = [[s, *(other for other in self._slices[name] if other != s)] for name, s in turn.items()]
        results = measure_devices(devices, self._type_name, self._options, self._caps)
        for session, found in zip(turn.values(), results, strict=True):
            numbers = [*astuple(found.speed)[:3], found.reserve_bytes, found.solo_bytes_per_second]
            self._keep(self._device_key(session), numbers)
        self.measure_devices(sessions)
        return True

    def measure_links(self, groups: Iterable[Sequence[SessionSpec]]) -> bool:
        """Those within each group that are not yet known. Says whether there were any."""
        measured = False
        for group in groups:
            devices = [name for name in self._slices if any(s.device.name == name for s in group)]
            pairs = list(combinations(devices, min(len(devices), 2)))
            if len(devices) > _MOST_DEVICES_PAIRED:
                pairs = [*pairwise(devices), (devices[0], devices[-1])]
            for key, ends in map(self._link, pairs):
                if len(group) > 1 and self._is_wanted(key, ends):
                    self._progress(f"measuring the link between {' and '.join(s.name for s in ends)}, once")
                    kernel_seconds = max(self._device(session).speed.kernel_seconds for session in ends)
                    self._keep(key, list(astuple(measure_link(ends, self._options, kernel_seconds))[:2]))
                    measured = True
        return measured

    def measure_host_links(self, sessions: Sequence[SessionSpec]) -> bool:
        """Of the GPUs that read pinned memory. Says whether any was not yet known."""
        measured = False
        for session in sessions:
            device, key = session.device, _host_link_key(session)
            if device.kind == "gpu" and device.reads_host_memory and self._is_wanted(key, [session]):
                self._progress(f"measuring the link between {device.name} and its host, once")
                # A host that cannot pin memory shows that when the model loads, with the remedy.
                with suppress(PinningError):
                    self._keep(key, [measure_host_link(session, self._options)])
                    measured = True
        return measured

    def forget(self) -> None:
        """Every measurement in the cache, of any device and type."""
        for path in self._folder.glob("*.bin"):
            with suppress(OSError):
                path.unlink()

    def _is_wanted(self, key: str, sessions: Sequence[SessionSpec]) -> bool:
        able = all(
            s.device.runs_kernels and can_measure(self._slices[s.device.name], self._caps) for s in sessions
        )
        return self._measuring and able and self._recall(key) is None

    def _device_key(self, session: SessionSpec) -> str:
        return f"{_kind_key(session)} {self._type_name}"

    def _device(self, session: SessionSpec) -> DeviceProfile:
        profile = typical_profile(session.device)
        if found := self._recall(self._device_key(session)):
            rate, flops, kernel_seconds, reserve_bytes, solo = found
            speed = DeviceSpeed(rate, flops, kernel_seconds)
            profile = replace(
                profile,
                speed=speed,
                reserve_bytes=int(reserve_bytes),
                source="measured",
                solo_bytes_per_second=solo,
            )
        if found := self._recall(_host_link_key(session)):
            profile = replace(profile, host_link_bytes_per_second=found[0])
        return profile

    def _link(self, devices: Sequence[str]) -> tuple[str, Sequence[SessionSpec]]:
        """The key and the ends of a link: all the slices of one device, or the first of each of two."""
        ends = self._slices[devices[0]] if len(devices) == 1 else [self._slices[name][0] for name in devices]
        places = sorted((_kind_key(end), end.device.name, end.device.identity) for end in ends)
        return f"{places} {self._options.transport}", ends

    def _recall(self, key: str) -> list[float] | None:
        if key not in self._known:
            self._known[key] = None
            with suppress(ValueError):
                good_until, *numbers = json.loads(self._cache.read(_FORMAT, key) or b"")
                self._known[key] = numbers if time.time() < good_until else None
        return self._known[key]

    def _keep(self, key: str, numbers: list[float]) -> None:
        self._known[key] = numbers
        self._cache.write(json.dumps([time.time() + self._life_seconds, *numbers]).encode(), _FORMAT, key)


def _host_link_key(session: SessionSpec) -> str:
    device = session.device
    return repr(("host link", device.name, device.identity, device.label, device.runtime))


def _kind_key(session: SessionSpec) -> str:
    """Equal for sessions that should be equally fast."""
    device, sliced = session.device, session.name != session.device.name
    return repr(
        (host_of(device.name), device.label, device.runtime, device.units, sliced, session.shares_cores)
    )
