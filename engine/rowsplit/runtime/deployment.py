"""Loads Programs on the workers, and submits steps to them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from rowsplit.device_spec import host_of
from rowsplit.ipc.messages import Allocated, CopyKv, LoadPrograms, ReadValue, RunStep, WeightSource
from rowsplit.ipc.weight_file import WeightFile
from rowsplit.lower.programs import Lowered
from rowsplit.ops.common.step_metadata import FENCE_BASE, HEADER_WORDS, SAMPLING, STEP, Table
from rowsplit.runtime.launch.hosts_file import Host, read_hosts
from rowsplit.runtime.supervisor import Answers, Supervisor
from rowsplit.step import KvCopy

PATIENCE_SECONDS = 10.0
_SLOWEST_FLOPS = {"cpu": 2e8, "gpu": 2e10}
"""Far under any real device, even a busy one: a deadline is for work that will never end."""
_SLOWEST_COPY_SECONDS = 0.5

Runs = Sequence[tuple[str, int]]
"""Sections, each with its rows."""


class Deployment:
    """One set of loaded Programs. It numbers the fences of each step, and gives each step a deadline."""

    def __init__(
        self, supervisor: Supervisor, lowered: Lowered, *, guarded: bool = False, first_sequence: int = 0
    ) -> None:
        """Begins to load; `loaded` gives each rank's allocations once every session is warm."""
        self.supervisor, self._fences, self._base = supervisor, lowered.fences, first_sequence
        self._held: list[tuple[RunStep, bytes]] = []
        self._held_seconds = 0.0
        self._flops = min(_SLOWEST_FLOPS[session.device.kind] for session in supervisor.sessions)
        if supervisor.owns_files:
            supervisor.files.close_changed()
        listed = read_hosts(supervisor.options)
        empty = self._stamped(np.zeros(HEADER_WORDS, np.int32), first_sequence - lowered.fences)

        def command(ranks: list[int]) -> LoadPrograms:
            name, programs = host_of(supervisor.sessions[ranks[0]].name), [lowered.programs[r] for r in ranks]
            host = listed.get(name) or Host(name)
            paths = {path for program in programs for path in program.paths}
            return LoadPrograms(
                programs,
                lowered.devices[ranks[0]],
                [_described(path, supervisor.files[path], host) for path in sorted(paths)],
                host.cache_bytes,
                len(supervisor.sessions),
                guarded,
                first_sequence,
                dict.fromkeys((STEP, SAMPLING), empty),
            )

        def loaded(answers: Answers) -> dict[int, Allocated]:
            supervisor.forget_output()
            return answers.results

        # Made first, since opening and hashing files may raise or take long.
        commands = {ranks[0]: command(ranks) for ranks in supervisor.worker_ranks}
        self.loaded: Future[dict[int, Allocated]] = supervisor.request(
            lambda ranks: commands[ranks[0]], convert=loaded
        )

    def submit(
        self,
        table_name: str,
        table: Table,
        runs: Runs,
        *,
        read: ReadValue | None = None,
        flops: float = 0.0,
        profile: bool = False,
        convert: Callable[[Answers], Any] = lambda answers: answers,
    ) -> Future[Any]:
        """Upload a table and run these sections, each for so many rows. Call it from one thread at a time."""
        step, payload = self._step(table_name, table, runs, flops, read, profile)
        return self.supervisor.request(step, payload, seconds=self._take_held(step), convert=convert)

    def hold(self, table_name: str, table: Table, runs: Runs, flops: float) -> None:
        """As `submit`, but sent with whatever comes next: a message can cost as much as a small pass."""
        self._held.append(self._step(table_name, table, runs, flops, None, profile=False))

    def withdraw_runs(self, runs: Runs) -> bool:
        """If the step that was held last has just these runs, it is left to upload its table alone."""
        if found := bool(self._held) and self._held[-1][0].runs == runs:
            self._held[-1][0].runs.clear()
        return found

    def resume(
        self,
        runs: Runs,
        read: ReadValue,
        convert: Callable[[Answers], Any],
        after: Sequence[Runs],
        after_flops: float,
    ) -> Future[Any]:
        """As `submit`, on tables that kernels have written. Each of `after` follows the read, with a base."""
        step, _ = self._step("", None, runs, 0, read, profile=False)
        seconds = self._take_held(step)
        # Their time counts towards the deadline of the next request.
        self._held_seconds = after_flops / self._flops
        step.after.extend(self._step("", None, each, 0, None, profile=False)[0] for each in after)
        return self.supervisor.request(step, seconds=seconds, convert=convert)

    def copy_kv(self, copies: Sequence[KvCopy]) -> Future[None]:
        if self._held:
            self.submit(STEP, np.zeros(HEADER_WORDS, np.int32), [])
        seconds = PATIENCE_SECONDS + self._held_seconds + _SLOWEST_COPY_SECONDS * len(copies)
        return self.supervisor.request(CopyKv(list(copies)), seconds=seconds, convert=lambda _: None)

    def _take_held(self, step: RunStep) -> float:
        """Puts the held steps before this one, and gives the seconds that all of them may take."""
        step.before.extend(self._held)
        seconds, self._held, self._held_seconds = PATIENCE_SECONDS + self._held_seconds, [], 0.0
        return seconds

    def _step(
        self,
        name: str,
        table: Table | None,
        runs: Runs,
        flops: float,
        read: ReadValue | None,
        profile: bool,
    ) -> tuple[RunStep, bytes]:
        self._held_seconds += flops / self._flops
        base, self._base = self._base, (self._base + self._fences) & 0xFFFF_FFFF
        # The workers' own waits outlast the front's, which can tell better who is at fault.
        seconds = 8 * (PATIENCE_SECONDS + self._held_seconds)
        payload = b"" if table is None else self._stamped(table, base)
        return RunStep(name, list(runs), base, seconds, read, profile), payload

    @staticmethod
    def _stamped(table: Table, base: int) -> bytes:
        table.view(np.uint32)[FENCE_BASE] = base & 0xFFFF_FFFF
        return table.tobytes()


def _described(path: Path, file: WeightFile, host: Host) -> WeightSource:
    if not host.name:
        return WeightSource(path, [file.path, file.descriptor_path], file.stamp, "")
    places = [Path(host.models, path.name)] if host.models else []
    # The hub's cache is under the home folder, which differs by user.
    home = os.path.expanduser("~")  # noqa: PTH111 (Path's own can raise)
    places += [file.path, *(["~" / file.path.relative_to(home)] if file.path.is_relative_to(home) else [])]
    return WeightSource(path, places, file.stamp, file.digest(lambda _: None))
