"""All that a dry run finds, as the object that `rowsplit plan --json` prints. Keys are only ever added."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from rowsplit.ops.common.builder import MTP_SECTIONS, Matrix
from rowsplit.planning.context import largest_context
from rowsplit.planning.memory_fit import MemoryFit
from rowsplit.planning.prediction import Prediction, predict
from rowsplit.planning.prompt_cache import plan_prompt_cache
from rowsplit.planning.search import Choice, Search
from rowsplit_partition.graph import ValueKind

VERSION = 1


def make_report(search: Search, choice: Choice, *, depth: int = 0, tensors: bool = False) -> dict[str, Any]:
    fit = choice.fit
    topology, limits, plan = fit.topology, fit.limits, fit.plan
    sizes, sessions = fit.sizes(limits), topology.sessions
    all_weights = sum(own.weight_bytes + own.host_bytes for own in sizes)
    layers: list[set[int]] = [set() for _ in sessions]
    for task in plan.tasks:
        for rank in task.ranges:
            layers[rank].add(task.node.layer)
    groups = {rank: number for number, group in enumerate(plan.request.groups) for rank in group}
    prompt_cache = plan_prompt_cache(fit)
    largest = largest_context(search, choice)
    refusal = prompt_cache.refusal if fit.fits else fit.refusal(largest_context=largest)
    described = [
        {
            "name": session.name,
            "weight_bytes": own.weight_bytes,
            "kv_bytes": own.kv_bytes,
            "scratch_bytes": own.scratch_bytes + own.pool_bytes,
            "pool_bytes": own.pool_bytes,
            "host_bytes": own.host_bytes,
            "pinned_bytes": own.host_bytes if rank in fit.offloads and fit.offloads[rank].pinned else 0,
            "runtime_bytes": fit.reserves[rank],
            "share": (own.weight_bytes + own.host_bytes) / all_weights,
            "device": session.device.label,
            "driver": session.device.driver,
            "group": groups[rank],
            "layers": sorted(layers[rank]),
        }
        for rank, (session, own) in enumerate(zip(sessions, sizes, strict=True))
    ]
    memory = [
        {
            "name": use.budget.name,
            "sessions": use.budget.sessions,
            "hosted": use.budget.hosted,
            "size_bytes": use.budget.size_bytes + use.budget.margin_bytes,
            "margin_bytes": use.budget.margin_bytes,
            "need_bytes": use.need_bytes,
            "capped": use.budget.capped,
        }
        for use in fit.uses(limits)
    ]
    return {
        "version": VERSION,
        "fits": refusal is None,
        "sessions": described,
        "memory": memory,
        "split": topology.mode,
        "transport": topology.transport.name,
        "layers": plan.graph.layers,
        "context": limits.context,
        "kv_tokens": limits.pages * limits.page_tokens,
        "step_tokens": limits.step_tokens,
        "prompt_cache": {
            "tokens": prompt_cache.slots.pages * limits.page_tokens,
            "session_bytes": list(prompt_cache.session_bytes),
        },
        "draft": _draft(fit),
        "largest_context": largest,
        "largest_context_of_split": fit.largest_context,
        "trained_context": fit.model.trained_context,
        **_predictions(fit, depth),
        "notes": [*choice.notes, *_misses(fit), *plan.notes],
        "refusal": refusal,
        **({"tensors": _tensors(fit)} if tensors else {}),
    }


def _draft(fit: MemoryFit) -> dict[str, Any] | None:
    """The bytes of the head or the draft model, which are a part of their sessions'."""
    if fit.model.head:
        weights: dict[bool, dict[str, int]] = {False: {}, True: {}}
        for node in fit.model.graph.nodes:
            own = (value for value in node.held if value.kind is ValueKind.WEIGHT)
            weights[node.section in MTP_SECTIONS] |= {value.name: value.size_bytes for value in own}
        return {
            "kind": "mtp",
            "weight_bytes": sum(weights[True][n] for n in weights[True].keys() - weights[False]),
        }
    if fit.draft is None:
        return None
    sizes = fit.draft.sizes(fit.limits)
    return {
        "kind": "model",
        "session": fit.topology.sessions[fit.draft.rank].name,
        "weight_bytes": sizes.weight_bytes,
        "kv_bytes": sizes.kv_bytes,
        "scratch_bytes": sizes.scratch_bytes,
    }


def _predictions(fit: MemoryFit, depth: int) -> dict[str, Any]:
    found = predict(fit, depth)
    sources = {fit.profile.of(session).source for session in fit.topology.sessions}
    return {
        "offload": _offload(fit, found) if found.host else None,
        "per_token": {
            "read_bytes": round(found.step.read_bytes),
            "exchanges": found.step.exchanges,
            "exchanged_bytes": found.step.exchanged_bytes,
            "collectives": Counter(
                transfer.collective.value
                for transfer in fit.plan.transfers
                if transfer.section not in MTP_SECTIONS
            ),
        },
        "predicted": {
            "decode": found.decode,
            "prefill": found.prefill,
            "pipelined_prefill": found.pipelined_prefill,
            "depth": depth,
            "figures": "usual" if "usual" in sources else sources.pop(),
        },
    }


def _offload(fit: MemoryFit, found: Prediction) -> dict[str, Any]:
    expert_bytes, host = sum(each.expert_bytes for each in found.host), found.host

    def mean(rates: Iterable[float]) -> float | None:
        weighted = (rate * each.expert_bytes for rate, each in zip(rates, host, strict=True))
        return sum(weighted) / expert_bytes if expert_bytes else None

    return {
        "same_bits": not any(offload.cpu for offload in fit.offloads.values()),
        "expert_bytes": round(expert_bytes),
        "dense_bytes": round(sum(each.dense_bytes for each in host)),
        "expert_cache_bytes": round(sum(each.cached_bytes for each in host)),
        "assumed_hit_rate": mean(each.hit_rate for each in host),
        "even_hit_rate": mean(each.even_hit_rate for each in host),
        "even_decode": found.even_decode,
        "prefill_by_tokens": {str(tokens): rate for tokens, rate in found.prefills.items()},
        "even_prefill_by_tokens": {str(tokens): rate for tokens, rate in found.even_prefills.items()},
        "streamed_experts_by_tokens": {str(tokens): part for tokens, part in found.streamed_experts.items()},
        "link_bytes_per_second": max(each.speeds.link_bytes_per_second for each in host),
        "cpu_bytes_per_second": max(each.speeds.cpu_bytes_per_second for each in host),
    }


def _misses(fit: MemoryFit) -> list[str]:
    """Says so where a ratio that was asked for is missed by more than 1% of the model."""
    ratio, weights = (
        fit.plan.request.ratio,
        [own.weight_bytes + own.host_bytes for own in fit.sizes(fit.limits)],
    )
    asked, reached = ([part / sum(parts) for part in parts] for parts in (ratio, weights))
    if not fit.options.shares or all(abs(a - b) <= 0.01 for a, b in zip(asked, reached, strict=True)):
        return []
    units = "layers" if len(fit.plan.request.groups) > 1 else "heads and blocks"
    wanted, got = (", ".join(f"{part:.1%}" for part in parts) for parts in (asked, reached))
    return [f"whole {units} come no nearer to the ratio's {wanted} than {got}"]


def _tensors(fit: MemoryFit) -> list[dict[str, Any]]:
    """For each matrix, the units of the axis that is cut which each session holds."""
    names, found = [session.name for session in fit.topology.sessions], []
    for task in fit.plan.tasks:
        for value in (value for value in task.node.held if isinstance(value.source, Matrix)):
            axis, split = value.axis_under(task.axis) or value.axes[0], value.source.row_axes
            at, scale = value.axes.index(axis), 1
            side = "experts" if axis.name == "expert" else "rows" if at < split else "columns"
            for finer in () if side == "experts" else value.axes[at + 1 : split if at < split else None]:
                scale *= finer.size
            parts = {names[rank]: task.part(value, rank, axis).scaled(scale) for rank in task.ranges}
            found.append(
                {
                    "name": value.name,
                    "type": value.source.format.name,
                    "cut": side,
                    "parts": {name: [part.start, part.stop] for name, part in parts.items()},
                }
            )
    return found
