"""Sends a whole round of drafts to the sessions as one message, which gets one answer."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rowsplit.ipc.messages import ReadValue
from rowsplit.lower.draft import DRAFT
from rowsplit.lower.rounds import ACCEPT, BEGIN, EXTEND
from rowsplit.ops.common.builder import BODY, HEAD, MTP_BODY, MTP_HEAD, SAMPLE
from rowsplit.ops.common.round_table import ROUND, outcomes, round_table
from rowsplit.ops.common.step_metadata import SAMPLING, STEP, sampling_table, step_table
from rowsplit.runtime.deployment import Deployment, Runs
from rowsplit.runtime.supervisor import Answers
from rowsplit.step import Outcome, Round


def submit_round(
    deployment: Deployment,
    round_: Round,
    lead: int,
    flops: float,
    logits: ReadValue | None,
    convert_logits: Callable[[Answers], Any],
    *,
    has_head: bool,
) -> tuple[Future[Any] | None, Future[list[Outcome]]]:
    """`flops` are of the check. The logits, if they are to be read, take a message of their own."""
    lanes, rows = len(round_.lanes), len(round_.lanes) * (round_.checked + 1)
    deployment.hold(STEP, step_table([lane.span for lane in round_.lanes]), [], 0)
    params = [lane.params for lane in round_.lanes for _ in range(round_.checked + 1)]
    deployment.hold(SAMPLING, sampling_table(params), [], 0)
    if draft_spans := [lane.draft_span for lane in round_.lanes if lane.draft_span is not None]:
        deployment.hold(DRAFT + STEP, step_table(draft_spans), [], 0)
    table, check, read = round_table(round_), [(BEGIN, lanes), (BODY, rows), (HEAD, rows)], None
    if logits is None:
        deployment.hold(ROUND, table, check, flops)
    else:
        read = deployment.submit(ROUND, table, check, read=logits, flops=flops, convert=convert_logits)
    # The answer leaves before the drafter's passes run, so the host has their time to spare too.
    return read, deployment.resume(
        [(SAMPLE, rows), (ACCEPT, lanes)],
        ReadValue(lead, ROUND, table.nbytes),
        lambda answers: outcomes(answers.payload),
        _draft_passes(round_.drafts, lanes, rows, has_head=has_head),
        flops * (1 + round_.drafts),
    )


def _draft_passes(drafts: int, lanes: int, rows: int, *, has_head: bool) -> list[Runs]:
    """Two parts for each pass, as the kernels number the fences: its body and head, and its sampling."""
    if has_head:
        body, head, sample, first_tokens = MTP_BODY, MTP_HEAD, SAMPLE, rows
    else:
        body, head, sample, first_tokens = DRAFT + BODY, DRAFT + HEAD, DRAFT + SAMPLE, 2 * lanes
    if not drafts:
        # A head reads every step, so that its KV is complete.
        return [[(body, rows)]] if has_head else []
    further: list[Runs] = [[(EXTEND, lanes), (body, lanes), (head, lanes)], [(sample, lanes)]]
    return [[(body, first_tokens), (head, lanes)], [(sample, lanes)], *further * (drafts - 1)]
