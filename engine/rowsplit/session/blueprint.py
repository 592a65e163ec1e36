"""From a model and the options to one Program per session, or to a refusal. It reads no weight."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from rowsplit.errors import InputError
from rowsplit.lower.programs import Lowering
from rowsplit.models.table import Model
from rowsplit.options import Options
from rowsplit.planning.figures import usual_figures
from rowsplit.planning.work import Workload
from rowsplit.session.arrangement import Arrangement, arrange
from rowsplit.session.choice import choose
from rowsplit.session.deployment import Lowered
from rowsplit.session.fitting import Fitting
from rowsplit.session.gauge import Meter
from rowsplit.session.hosts import find_devices
from rowsplit.step import Limits
from rowsplit_partition.plan import Plan
from rowsplit_partition.verifier import verify

__all__ = ["Blueprint", "arrange", "design", "draft", "find_devices"]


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


def design(
    model: Model,
    options: Options,
    progress: Callable[[str], None] | None = None,
    without: Collection[str] = (),
) -> Blueprint:
    """Choose what the options leave open. `without` names sessions to leave out."""
    workload = Workload(model.graph)
    meter = Meter(options, workload.main_type, progress)
    return _accepted(choose(model, options, find_devices(options), meter, workload, without), without)


def draft(model: Model, options: Options, arrangement: Arrangement) -> Blueprint:
    """For an arrangement that is settled."""
    reserves = [usual_figures(seat.device).reserve_bytes for seat in arrangement.seats]
    return _accepted(Fitting(model, options, arrangement, Workload(model.graph), reserves))


def _accepted(fitting: Fitting, without: Collection[str] = ()) -> Blueprint:
    if not fitting.fits:
        raise InputError(fitting.refusal(sorted(without)))
    verify(fitting.plan)
    return Blueprint(fitting.arrangement, fitting.plan, fitting.limits)
