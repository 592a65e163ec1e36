"""Sizes the prompt cache, from the RAM that a plan leaves on each host.

Every session keeps its own part of each cached page, so the host with the least room bounds them all.
"""

from dataclasses import dataclass, replace

from rowsplit.device_spec import host_of
from rowsplit.lower.prompt_cache import kv_buffers
from rowsplit.planning.memory_budget import FRONT_BYTES, MARGIN_BYTES, size_text
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.step import HostSlotCounts
from rowsplit_partition.graph import ValueKind

_MOST_DEFAULT_BYTES = 4 << 30
_MOST_DEFAULT_POOLS = 4
_DEFAULT_PART_OF_RAM = 0.25
_CONVERSATION_TOKENS = 4096
"""The size is divided between pages, windows and recurrent states as for conversations of this length."""


@dataclass(frozen=True)
class PromptCachePlan:
    """The slots that the cache has, and the bytes of host memory that each session takes for them."""

    slots: HostSlotCounts
    session_bytes: tuple[int, ...]
    refusal: str | None = None


def plan_prompt_cache(fit: MemoryFit) -> PromptCachePlan:
    limits, sessions, asked = fit.limits, fit.topology.sessions, fit.options.prompt_cache_bytes
    if asked == 0:
        return PromptCachePlan(HostSlotCounts(), (0,) * len(sessions))

    tasks = (t for t in fit.plan.tasks if any(value.kind is ValueKind.STATE for value in t.node.held))
    stateful = replace(fit.plan, steps=tuple(tasks))
    with_one_slot = replace(limits, prompt_cache=HostSlotCounts(1, 1, 1))
    buffers = [kv_buffers(stateful, rank, with_one_slot) for rank in range(len(sessions))]

    def session_bytes(slots: HostSlotCounts) -> tuple[int, ...]:
        return tuple(sum(each.host_bytes * getattr(slots, each.kind) for each in own) for own in buffers)

    # A conversation goes on from the end of its last prompt or of its last reply, so it needs two of each.
    pages = min(limits.pages, _CONVERSATION_TOKENS // limits.page_tokens)
    windows = min(pages, 2 * limits.pages_per_window) if limits.window else 0
    conversation = HostSlotCounts(pages, windows, 2 * bool(limits.states))
    needs: dict[str, int] = {}
    for session, size_bytes in zip(sessions, session_bytes(conversation), strict=True):
        needs[host_of(session.name)] = needs.get(host_of(session.name), 0) + size_bytes

    counts, refusal = [] if asked else [_MOST_DEFAULT_POOLS * limits.pages / pages], None
    for host, need_bytes in needs.items():
        spare = _spare_bytes(fit, host)
        if need_bytes:
            counts.append((asked or min(_MOST_DEFAULT_BYTES, _DEFAULT_PART_OF_RAM * spare)) / need_bytes)
        if asked and need_bytes and asked > spare:
            refusal = (
                f"--prompt-cache asks for {size_text(asked)}, and beside the model {host or 'this host'} "
                f"can spare {size_text(spare)} of RAM; lower it, or give 0 for none."
            )
    slots = HostSlotCounts(*(int(each * min(counts, default=0)) for each in conversation))
    return PromptCachePlan(slots, session_bytes(slots), refusal)


def _spare_bytes(fit: MemoryFit, host: str) -> int:
    here = [session for session in fit.topology.sessions if host_of(session.name) == host]
    in_ram = {s.name for s in here if s.device.kind == "cpu" or s.device.unified_memory}
    left = [
        -use.short_bytes
        for use in fit.uses(fit.limits)
        if in_ram & {*use.budget.sessions} or (use.budget.is_ram and host_of(use.budget.name) == host)
    ]
    unused = max(session.device.host_bytes for session in here) - FRONT_BYTES - MARGIN_BYTES
    return max(min(left, default=unused), 0)
