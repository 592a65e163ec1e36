"""What the options leave open: the sessions on offer, and each way to choose and group them.

A named mode or a ratio keeps every session, and so do the slices of a single device.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from rowsplit.device import Survey
from rowsplit.device_spec import host_of
from rowsplit.options import Options
from rowsplit.planning.hardware import HardwareProfile
from rowsplit.planning.sessions import SessionSpec, are_alike, session_specs
from rowsplit.planning.topology import build_topology
from rowsplit_partition.plan import Mode

DEVICE_GAIN = 1.02
"""What one more device must gain in order to be used."""
TENSOR_GAIN = 1.07
"""What `tensor` must gain in order to be worth giving up the same bits."""


@dataclass(frozen=True)
class Candidate:
    """Groups of sessions and a mode. The ratio is worked out later."""

    groups: tuple[tuple[SessionSpec, ...], ...]
    mode: Mode
    fastest_first: bool = False
    """Whether a slower group takes only the layers that the faster ones cannot hold."""
    offloaded: bool = False
    """Whether its GPUs keep weights in host memory."""

    @property
    def sessions(self) -> list[SessionSpec]:
        return [session for group in self.groups for session in group]

    @property
    def handicap(self) -> float:
        """What its time is multiplied by when candidates are ranked."""
        devices = len({session.device.name for session in self.sessions})
        return (
            DEVICE_GAIN**devices
            * (TENSOR_GAIN if self.mode is Mode.TENSOR else 1)
            * (1 + 1e-3 * self.offloaded)
        )


class Offer:
    """The sessions that the planner may use. `without` names sessions to leave out."""

    def __init__(
        self, options: Options, found: Survey, without: Collection[str] = (), *, pinning: bool = True
    ) -> None:
        """`pinning` is false where host memory has proved impossible to pin."""
        self.options, self.pinning = options, pinning
        self.given = given = build_topology(options, found, without)
        whole = session_specs((tuple(d.name for d in found.devices if d.name not in without),), found)
        is_open = options.spec is None and options.shares is None
        self.sessions = whole if is_open else list(given.sessions)
        offered = {session.device.name for session in self.sessions}
        self.unnamed = [session for session in whole if session.device.name not in offered]
        """Devices that the options rule out. A CPU among them may still run ops that have no GPU kernel."""
        self.is_auto = options.split == "auto" and len(offered) > 1
        """Whether the planner chooses the devices and the mode."""
        self.is_settled = len(self.sessions) == 1 or bool(options.shares and not self.is_auto)
        self.by_units = not self.is_auto and are_alike(given.sessions)
        """Whether the named devices are all of one model, so that their units give the ratio."""

    @property
    def sessions_to_measure(self) -> Sequence[SessionSpec]:
        """Those whose speeds the choice depends on."""
        if self.is_settled or self.by_units:
            return ()
        return self.sessions if self.is_auto else self.given.sessions

    @property
    def spares(self) -> tuple[SessionSpec, ...]:
        """The sessions that a named mode uses only for what the GPUs cannot hold."""
        return tuple(session for session in self.sessions if session.name not in names(self.given.sessions))

    def helper(self, host: str) -> SessionSpec | None:
        """The CPU that may take part of the arithmetic on a host's host-resident weights."""
        if self.options.deterministic:
            return None
        allowed = [*self.sessions, *(self.unnamed if self.options.spec is None else ())]
        cpus = (
            s for s in allowed if s.device.kind == "cpu" and s.device.runs_kernels and host_of(s.name) == host
        )
        return next((session for session in cpus if session.name == session.device.name), None)

    def candidates(self, profile: HardwareProfile) -> list[Candidate]:
        return list(dict.fromkeys(self._open(profile) if self.is_auto else self._named()))

    def _named(self) -> Iterator[Candidate]:
        given = self.given
        groups = tuple(map(tuple, given.groups))
        yield Candidate(groups, given.request.mode)
        if self.spares:
            yield Candidate((self.spares, *groups), given.request.mode, fastest_first=True)

    def _open(self, profile: HardwareProfile) -> Iterator[Candidate]:
        given, free = self.given, self.options.shares is None
        named = {
            given.sessions[rank].name: at for at, group in enumerate(given.request.groups) for rank in group
        }
        groupings: list[Callable[[SessionSpec], Hashable]] = [lambda session: named.get(session.name)]
        if len(given.request.groups) == 1:
            groupings = [
                lambda session: 0,
                lambda session: (host_of(session.name), session.device.kind),
                lambda session: session.device.name,
            ]
        rates = Counter[str]()
        for session in self.sessions:
            rates[session.device.name] += int(profile.of(session).speed.bytes_per_second)
        by_speed = [name for name, _ in rates.most_common()]
        subsets = [by_speed[:count] for count in range(1, len(by_speed) + 1)] + [[name] for name in by_speed]
        linked = self._best_linked(profile)
        subsets += [linked[:count] for count in range(2, len(linked))]
        # The bits of `tensor` follow the split, which changes when a device is lost.
        modes = [mode for mode in Mode if not (mode is Mode.TENSOR and self.options.deterministic)]
        for subset in subsets if free else [by_speed]:
            for grouping in groupings:
                groups: dict[Hashable, list[SessionSpec]] = {}
                for session in (session for session in self.sessions if session.device.name in subset):
                    groups.setdefault(grouping(session), []).append(session)
                is_mixed = any(len({s.device.kind for s in group}) > 1 for group in groups.values())
                if is_mixed and free and self.options.deterministic and len(groupings) > 1:
                    continue
                # A CPU goes first: the embedding table is large and hardly read, and the head is read whole.
                ordered = sorted(groups.values(), key=lambda group: free and group[0].device.kind != "cpu")
                for mode in modes if max(map(len, ordered)) > 1 else [Mode.ROW]:
                    yield Candidate(tuple(map(tuple, ordered)), mode, fastest_first=len(ordered) > 1)

    def _best_linked(self, profile: HardwareProfile) -> list[str]:
        """The GPUs, from the pair with the fastest link on, so that a card on a riser comes last."""
        waiting = list({s.device.name: s for s in self.sessions if s.device.kind == "gpu"}.values())

        def rate(sessions: Sequence[SessionSpec]) -> float:
            return profile.link(sessions).bytes_per_second

        if len(waiting) < 3 or len({rate(pair) for pair in combinations(waiting, 2)}) == 1:
            return []
        found = list(max(combinations(waiting, 2), key=rate))
        while waiting := [session for session in waiting if session not in found]:
            found.append(max(waiting, key=lambda session: rate([found[0], session])))
        return [session.device.name for session in found]


def names(sessions: Sequence[SessionSpec]) -> list[str]:
    return [session.name for session in sessions]
