"""Plans for this machine: surveys it, measures what the planner asks for, and plans again if need be."""

from collections.abc import Callable, Collection
from dataclasses import replace

from rowsplit.device import Survey
from rowsplit.drivers.discovery import survey
from rowsplit.errors import DeviceError
from rowsplit.models.registry import Model
from rowsplit.options import Options
from rowsplit.planning.candidates import Offer
from rowsplit.planning.context import needed_fallback
from rowsplit.planning.cost import CostModel
from rowsplit.planning.explain import explained
from rowsplit.planning.planner import ExecutionPlan, accepted
from rowsplit.planning.search import Choice, Search
from rowsplit.runtime.calibrate.profiler import Profiler
from rowsplit.runtime.calibrate.setbacks import Setbacks
from rowsplit.runtime.inventory import Inventory
from rowsplit.runtime.launch.host_survey import find_devices
from rowsplit.runtime.launch.hosts_file import with_hosts_read

Progress = Callable[[str], None] | None


def survey_for_load(
    options: Options, inventory: Inventory, without: Collection[str], tell: Callable[[str], None]
) -> tuple[Survey, Collection[str]]:
    """The devices, and the sessions to leave out. The first survey gives the devices their names for good."""
    if inventory.is_bound:
        return inventory.survey(without)
    found = find_devices(options)
    inventory.bind(found)
    # With no device named, a listed host that fails is simply not used, so only this tells of it.
    for problem in found.problems if options.hosts and not options.devices else ():
        tell(problem)
    return found, without


def plan_model(
    model: Model,
    options: Options,
    progress: Progress = None,
    without: Collection[str] = (),
    setbacks: Setbacks | None = None,
    found: Survey | None = None,
) -> ExecutionPlan:
    """Choose what the options leave open. `without` names sessions to leave out."""
    setbacks = setbacks or Setbacks()
    planner = LocalPlanner(model, options, progress, setbacks=setbacks, found=found)
    choice = planner.choose(without)
    if fallback := needed_fallback(planner.search, choice):
        return plan_model(fallback, options, progress, without, setbacks, found)
    return accepted(replace(choice, notes=(*setbacks.notes, *choice.notes)), without, planner.search)


class LocalPlanner:
    """Gives the pure planner the devices that are present, and their measurements."""

    def __init__(
        self,
        model: Model,
        options: Options,
        progress: Progress,
        *,
        measuring: bool = True,
        setbacks: Setbacks | None = None,
        found: Survey | None = None,
    ) -> None:
        options = with_hosts_read(options)
        self._model, self._options, self._progress, self._measuring = model, options, progress, measuring
        self.search: Search
        """The latest one."""
        self._setbacks = setbacks or Setbacks()
        self._found = self._setbacks.applied(found or find_devices(options))
        self._costs = CostModel(model.graph)

    def choose(self, without: Collection[str] = (), *, predicting: bool = False) -> Choice:
        """A run measures only what it has to choose between. A prediction needs all that it uses."""
        try:
            choice = self._measured(without, predicting)
        except DeviceError as error:
            # A device that nobody asked for, and that fails its measurement, must not stop the others.
            others = {device.name for device in self._found.devices} - {*without, error.session}
            if self._options.spec or self._options.shares or error.session in (None, *without) or not others:
                raise
            choice = self.choose([*without, str(error.session)], predicting=predicting)
            note = f"{error.session} is left out: {str(error).rstrip('.')}"
            return replace(choice, notes=(note, *choice.notes))
        # Only the kinds of device that the options name were looked for, and a missing kernel needs a CPU.
        has_cpu = any(device.kind == "cpu" for device in self._found.devices)
        if not has_cpu and any(not obstacle.of_size for obstacle in choice.fit.obstacles):
            cpus = survey(self._options.driver, gpus=False).devices
            self._found = replace(self._found, devices=(*self._found.devices, *cpus))
            return self._measured(without, predicting)
        return choice

    def _measured(self, without: Collection[str], predicting: bool) -> Choice:
        offer = Offer(self._options, self._found, without, pinning=self._setbacks.pinning)
        sessions, type_name = [*offer.sessions, *offer.unnamed], self._costs.main_type
        profiler = Profiler(
            sessions,
            self._options,
            type_name,
            self._progress,
            measuring=self._measuring,
            caps=offer.given.caps,
        )

        def search() -> Search:
            self.search = Search(self._model, offer, profiler.profile(), self._costs)
            return self.search

        profiler.measure_devices(offer.sessions_to_measure)
        first = search()
        choice = explained(search() if profiler.measure_links(first.links_to_measure()) else first)
        while choice.fit.fits and (predicting or choice.fit.offloads):
            used, offloads = choice.fit.topology, choice.fit.offloads
            # Host-resident work is divided by the speeds of the link and of the CPU that helps.
            helpers = {offload.cpu.name for offload in offloads.values() if offload.cpu}
            new = profiler.measure_devices([*used.sessions, *(s for s in sessions if s.name in helpers)])
            new |= profiler.measure_host_links(
                [used.sessions[rank] for rank in offloads if offloads[rank].pinned]
            )
            if not (profiler.measure_links(used.groups if predicting else []) or new):
                break
            choice = explained(search())
        return choice
