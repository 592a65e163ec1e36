"""Sends to the CPU the layers that a device has no kernel for, or cannot hold in one allocation.

A missing kernel may call on a CPU that the options do not name. A lack of memory may not.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from rowsplit.drivers.discovery import Survey, survey
from rowsplit.options import Options
from rowsplit.session.arrangement import Arrangement
from rowsplit.session.fitting import Fitting
from rowsplit.session.seats import Seat, choose_transport, seat_sessions

_NO_SHARE = 1e-9
"""Of the ratio's sum: enough to take part, and too little to be given a layer."""


def with_refuge(
    fit: Callable[[Arrangement], Fitting],
    arrangement: Arrangement,
    options: Options,
    found: Survey,
    offered: Sequence[Seat],
    without: Collection[str],
) -> Fitting:
    fitting, pinned = fit(arrangement), frozenset[int]()
    while obstacles := [o for o in fitting.obstacles if o.layers - pinned]:
        seats = fitting.arrangement.seats
        cpus = [seat for seat in (*seats, *offered) if seat.device.kind == "cpu"]
        if not cpus and not any(obstacle.of_size for obstacle in obstacles):
            cpus = [seat for seat in _unnamed_cpus(options, found, seats) if seat.name not in without]
        if not cpus or any(seats[obstacle.rank].device.kind == "cpu" for obstacle in obstacles):
            break
        notes = [
            f"{seats[o.rank].name} {o.reason}, so {cpus[0].name} runs "
            f"{layers_text(o.layers, fitting.plan.graph.layers)}"
            for o in obstacles
        ]
        pinned = pinned.union(*(obstacle.layers for obstacle in obstacles))
        fitting = fit(_pinned(fitting.arrangement, cpus[0], pinned, notes, options))
    return fitting


def layers_text(layers: Collection[int], count: int) -> str:
    """Like `the embedding, layers 0-3, 7 and the head`."""
    runs: list[list[int]] = []
    for layer in sorted(layer for layer in layers if 0 <= layer < count):
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    numbers = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    parts = ["the embedding"] * (-1 in layers)
    parts += [f"layer{'s' * (sum(map(len, runs)) > 1)} {numbers}"] * bool(runs)
    parts += ["the head"] * (count in layers)
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:]))) or "no layer"


def _unnamed_cpus(options: Options, found: Survey, taken: Sequence[Seat]) -> list[Seat]:
    if not any(device.kind == "cpu" for device in found.devices) and all(s.device.address for s in taken):
        found = survey(options.driver, gpus=False)
    names = tuple(device.name for device in found.devices if device.kind == "cpu")[:1]
    worker = 1 + max(seat.worker for seat in taken)
    return [replace(seat, worker=worker) for seat in seat_sessions((names,), found)]


def _pinned(
    arrangement: Arrangement, cpu: Seat, layers: frozenset[int], notes: Sequence[str], options: Options
) -> Arrangement:
    """The CPU becomes a group of its own, if it is not one, and keeps any share that it had."""
    request, seats = arrangement.request, arrangement.seats
    ratio = list(request.ratio)
    if cpu not in seats:
        seats, ratio = (*seats, cpu), [*ratio, 0.0]
    rank = seats.index(cpu)
    ratio[rank] = ratio[rank] or _NO_SHARE * sum(ratio)
    groups = request.groups
    if (rank,) not in groups:
        groups = ((rank,), *(tuple(other for other in group if other != rank) for group in groups))
    return replace(
        arrangement,
        seats=seats,
        request=replace(request, groups=groups, ratio=tuple(ratio), pinned=layers, refuge=(rank,)),
        transport=choose_transport(seats, options.transport),
        notes=tuple(dict.fromkeys((*arrangement.notes, *notes))),
    )
