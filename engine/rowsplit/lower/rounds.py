"""Adds to the Programs the small kernels that lead from one pass of a round of drafts to the next.

A kernel may read the step's tables before the one ahead of it in a batch has ended, so each of these must be
the last of its batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rowsplit.device import Device
from rowsplit.lower.draft import DRAFT
from rowsplit.lower.joined import Buckets, joined
from rowsplit.ops.common.builder import BODY, HEAD, MTP_BODY, MTP_HEAD, SAMPLE
from rowsplit.ops.common.launch_context import kernel, pitch
from rowsplit.ops.common.round_table import CURSORS, ROUND
from rowsplit.ops.common.step_metadata import SAMPLING, STEP
from rowsplit.program import Launch, Program
from rowsplit.step import Limits
from rowsplit_partition.plan import Plan

BEGIN, ACCEPT, EXTEND = "begin_round", "accept_drafts", "extend_drafts"
"""Each is named after its kernel."""
WHOLE_CHECK, REST_OF_DRAFT, WHOLE_DRAFT = "whole check", "rest of a draft", "whole draft"
"""Sections that join others. Only a lone session has them."""
NGRAM_KINDS = ("gpu",)
"""The devices that check n-grams in rounds. Beside a CPU's steps, the host's turn is too short to matter."""


def drafter_sections(*, has_head: bool) -> tuple[str, str, str]:
    """The body, the head and the sampling of a drafter's pass."""
    return (MTP_BODY, MTP_HEAD, SAMPLE) if has_head else (DRAFT + BODY, DRAFT + HEAD, DRAFT + SAMPLE)


def has_ngram_rounds(devices: Sequence[Device], limits: Limits) -> bool:
    """Long drafts would take too many slots of recurrent state."""
    return not limits.states and all(device.kind in NGRAM_KINDS for device in devices)


def with_rounds(
    plan: Plan, programs: Sequence[Program], devices: Sequence[Device], limits: Limits, fences: int
) -> Sequence[Program]:
    """Unchanged unless every session gets the sampled tokens, and has kernels to follow them with."""
    sampled, drafter = plan.graph.outputs[1], DRAFT if DRAFT + STEP in programs[0].buffers else ""
    guesses = not drafter and not limits.head
    gets_tokens = all(ROUND in each.buffers and sampled.name in each.buffer_of for each in programs)
    if not gets_tokens or not all(device.runs_kernels for device in devices):
        return programs

    def extended(program: Program, device: Device) -> Program:
        group_size, lanes = device.group_size(32), limits.step_outputs // 2
        defines = {
            "HEAD": int(limits.head is not None),
            "HEAD_HAS_KV": int(limits.head == "layer"),
            "GUESSES": int(guesses),
            "RECURRENT": int(limits.states > 0),
            "SAMPLES": int(program.rank == plan.lead),
            "MOST_DRAFTS": limits.draft_tokens,
        }
        tokens = program.buffer_of[sampled.name], pitch(sampled), limits.vocab
        arguments = ROUND, CURSORS, *tokens, fences, STEP, SAMPLING, drafter + STEP, drafter + SAMPLING
        sections = dict(program.sections)
        for name in (BEGIN, ACCEPT) if guesses else (BEGIN, ACCEPT, EXTEND):
            files = "common/step_metadata.cl", "common/round_table.cl"
            chosen = kernel(name, *files, group_size=group_size, resident=1, local_bytes=0, **defines)
            sections[name] = {
                limits.step_outputs: (Launch(chosen, (-(-lanes // group_size), 1, 1), arguments, name),)
            }
        if len(programs) == 1 and not program.host_bytes:
            sections |= _joined(sections, () if guesses else drafter_sections(has_head=not drafter))
        return replace(program, sections=sections, buffer_of={**program.buffer_of, ROUND: ROUND})

    return list(map(extended, programs, devices))


def _joined(sections: Mapping[str, Buckets], drafter: Sequence[str]) -> dict[str, Buckets]:
    """Each goes up to the most rows that are sampled."""
    parts: dict[str, Sequence[str]] = {WHOLE_CHECK: (BODY, HEAD, SAMPLE, ACCEPT)}
    if drafter:
        parts |= {REST_OF_DRAFT: (*drafter[1:], EXTEND), WHOLE_DRAFT: (*drafter, EXTEND)}
    return {name: joined(sections, names, max(sections[SAMPLE])) for name, names in parts.items()}
