"""Sends a whole round of drafts to the sessions as one message, which gets one answer."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rowsplit.ipc.messages import ReadValue
from rowsplit.lower.draft import DRAFT
from rowsplit.lower.rounds import (
    ACCEPT,
    BEGIN,
    EXTEND,
    REST_OF_DRAFT,
    WHOLE_CHECK,
    WHOLE_DRAFT,
    drafter_sections,
)
from rowsplit.ops.common.builder import BODY, HEAD, SAMPLE
from rowsplit.ops.common.round_table import ROUND, outcomes, round_table
from rowsplit.ops.common.step_metadata import SAMPLING, STEP, sampling_table, step_table
from rowsplit.program import Program
from rowsplit.runtime.deployment import Deployment, Runs
from rowsplit.runtime.supervisor import Answers
from rowsplit.step import Outcome, Round


class RoundRunner:
    """Turns rounds into steps of the model's `Deployment`."""

    def __init__(self, deployment: Deployment, lead: Program, *, has_head: bool) -> None:
        self._deployment, self._rank, self._has_head = deployment, lead.rank, has_head
        self._is_joined = WHOLE_CHECK in lead.sections

    def submit(
        self, round_: Round, flops: float, logits: ReadValue | None, convert_logits: Callable[[Answers], Any]
    ) -> tuple[Future[Any] | None, Future[list[Outcome]]]:
        """`flops` are of the check. The logits, if they are to be read, take a message of their own."""
        deployment, lanes, count = self._deployment, len(round_.lanes), round_.checked + 1
        deployment.hold(STEP, step_table([lane.span for lane in round_.lanes]), [], 0)
        params = [lane.params for lane in round_.lanes for _ in range(count)]
        deployment.hold(SAMPLING, sampling_table(params), [], 0)
        if draft_spans := [lane.draft_span for lane in round_.lanes if lane.draft_span is not None]:
            deployment.hold(DRAFT + STEP, step_table(draft_spans), [], 0)
        table, rows, read = round_table(round_), lanes * count, None
        forward, sampling = [(BEGIN, lanes), (BODY, rows), (HEAD, rows)], [(SAMPLE, rows), (ACCEPT, lanes)]
        if self._is_joined and logits is None:
            forward, sampling = forward[:1], [(WHOLE_CHECK, rows)]
        if logits is None:
            deployment.hold(ROUND, table, forward, flops)
        else:
            read = deployment.submit(ROUND, table, forward, read=logits, flops=flops, convert=convert_logits)
        # The answer leaves before the drafter's passes run, so the host has their time to spare too.
        return read, deployment.resume(
            sampling,
            ReadValue(self._rank, ROUND, table.nbytes),
            lambda answers: outcomes(answers.payload),
            self._draft_passes(round_.drafts, lanes, rows),
            flops * (1 + round_.drafts),
        )

    def _draft_passes(self, drafts: int, lanes: int, rows: int) -> list[Runs]:
        """Two parts for each pass, as the kernels number the fences. A session that runs alone has none."""
        body, head, sample = drafter_sections(has_head=self._has_head)
        first = body, rows if self._has_head else 2 * lanes
        if not drafts:
            # A head reads every step, so that its KV is complete.
            return [[first]] if self._has_head else []
        if self._is_joined:
            return [[first, (REST_OF_DRAFT, lanes), *[(WHOLE_DRAFT, lanes)] * (drafts - 1)]]
        sampling = [(sample, lanes), (EXTEND, lanes)]
        further: list[Runs] = [[(body, lanes), (head, lanes)], sampling]
        return [[first, (head, lanes)], sampling, *further * (drafts - 1)]
