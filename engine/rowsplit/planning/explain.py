"""Says in plain sentences what the search chose for the user, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from rowsplit.options import counted
from rowsplit.planning.candidates import Candidate, names
from rowsplit.planning.context import with_default_context
from rowsplit.planning.cost import Pace
from rowsplit.planning.memory_budget import size_text
from rowsplit.planning.memory_fit import DEFAULT_CONTEXTS, MemoryFit
from rowsplit.planning.offload import can_offload
from rowsplit.planning.search import Choice, Search
from rowsplit.planning.sessions import are_alike
from rowsplit_partition.plan import Mode


def explained(search: Search) -> Choice:
    """The search's choice, with every note."""
    search, choice = with_default_context(search)
    model = search.model
    notes = [*(_reasons(search, choice, choice.candidate) if choice.candidate else ()), *choice.notes]
    notes += _host_resident(search, choice.fit)
    notes += _limit_of_determinism(search, choice.fit)
    notes += _cost_of_streams(search, choice.fit)
    if (search.offer.options.context or 0) > model.trained_context:
        trained = f"{model.trained_context:,} tokens"
        notes.append(f"the model was trained for {trained}, and may answer badly beyond them")
    return replace(choice, notes=tuple(notes))


def _reasons(search: Search, choice: Choice, candidate: Candidate) -> Iterator[str]:
    offer, fit = search.offer, choice.fit
    used = names(fit.topology.sessions)
    helping = [offload.cpu.name for offload in fit.topology.offloads.values() if offload.cpu]
    unused = list(dict.fromkeys(s.device.name for s in offer.sessions if s.name not in (*used, *helping)))
    if unused and offer.is_auto:
        yield _why_left_out(search, unused, candidate)
    gpus = [session.name for session in candidate.sessions if session.device.kind == "gpu"]
    cpus = [session.name for session in candidate.sessions if session.device.kind == "cpu"]
    if (
        gpus
        and cpus
        and not candidate.offloaded
        and sum(search.capacities[name] for name in gpus) < 1
        and not offer.options.shares
    ):
        held = dict(zip(used, (sizes.weight_bytes for sizes in fit.sizes(fit.limits)), strict=True))
        part = sum(held[name] for name in cpus) / sum(held.values())
        if part:
            share = f"{part:.0%}" if part >= 0.01 else "under 1%"
            yield f"{share} of the weights spill to {', '.join(cpus)}, for lack of room on {', '.join(gpus)}"
    if offer.is_auto and candidate.mode is Mode.TENSOR:
        yield "tensor mode is predicted to be clearly faster; --split row gives one device's bits"


def _host_resident(search: Search, fit: MemoryFit) -> Iterator[str]:
    options, offloads, sessions = search.offer.options, fit.topology.offloads, fit.topology.sessions
    nodes = frozenset().union(*(offload.nodes for offload in offloads.values()))
    layers = {node.layer for node in nodes if node.op == "experts"}
    if options.host_expert_layers and not layers:
        flag = "--cpu-moe" if options.cpu_moe else "--n-cpu-moe"
        if any(map(can_offload, sessions)):
            yield f"{flag} keeps no experts in host memory, as those layers have none"
        else:
            yield f"{flag} changes nothing, as no GPU has memory of its own"
    unpinned = [sessions[rank].name for rank, offload in offloads.items() if not offload.pinned]
    if options.expert_cache_bytes and (not layers or len(unpinned) == len(offloads)):
        yield "--expert-cache changes nothing, as no experts are in pinned host memory"
    if not offloads:
        return
    matrices = sum(node.op == "matmul" for node in nodes)
    kinds = [f"the experts of {counted(len(layers), 'layer')}"] * bool(layers)
    kinds += [f"{matrices} dense {'matrix' if matrices == 1 else 'matrices'}"] * bool(matrices)
    kinds += ["the embedding"] * any(node.op == "embed" for node in nodes)
    size = size_text(sum(own.host_bytes for own in fit.sizes(fit.limits)))
    gpus = ", ".join(sessions[rank].name for rank in offloads)
    why = f"for lack of room on {gpus}"
    if search.offloader.is_forced:
        why = f"as asked and {why}" if matrices else "as asked"
    yield f"{size} of weights stay in {'pinned ' * (not unpinned)}host memory, {why}: {', '.join(kinds)}"
    if unpinned and search.offer.pinning:
        those = ", ".join(unpinned)
        yield f"kernels on {those} cannot read host memory, so nothing is cached there, which is slower"
    if any(
        offload.is_unaided and any(node.op == "experts" for node in offload.nodes)
        for offload in offloads.values()
    ):
        yield (
            "with no cache and no CPU to help, every token fetches all experts, which is very slow; "
            "a CPU helps if --devices allows it and --deterministic is left out"
        )
    if helpers := dict.fromkeys(offload.cpu.name for offload in offloads.values() if offload.cpu):
        # With no cache, a GPU alone would fetch all experts for every token.
        remedy = "; name only GPUs in --devices for the bits of the whole model on the GPU"
        varies = f"{', '.join(helpers)} takes part of the arithmetic on them, so the last bits can vary"
        yield varies if unpinned and layers else varies + remedy
    else:
        yield "the GPU does all the arithmetic on them, so the bits are those of the whole model on the GPU"


def _limit_of_determinism(search: Search, fit: MemoryFit) -> Iterator[str]:
    sessions = fit.topology.sessions
    is_summed = len(sessions) > len(fit.topology.groups) and fit.topology.request.mode is Mode.TENSOR
    if search.offer.options.deterministic and (is_summed or not are_alike(sessions)):
        cause = "in tensor mode" if is_summed else "on unlike devices"
        yield f"{cause}, --deterministic keeps the bits only of this very split, not after losing a device"


def _cost_of_streams(search: Search, fit: MemoryFit) -> Iterator[str]:
    """Recurrent state is allocated for every stream, used or not."""
    limits, options = fit.limits, search.offer.options
    if not limits.states or limits.most_sequences == 1 or not fit.fits:
        return
    kinds = {session.device.kind for session in fit.topology.sessions}
    is_short = not (options.context or options.kv_tokens) and limits.context < min(
        DEFAULT_CONTEXTS[0], search.model.trained_context
    )
    displaced = ["weights"] * bool(fit.topology.offloads or len(kinds) > 1) + ["the context"] * is_short
    if displaced:
        yield (
            f"the state of {limits.most_sequences} streams takes room from {' and '.join(displaced)}, "
            "so lower --streams if you need fewer"
        )


def _why_left_out(search: Search, unused: Sequence[str], chosen: Candidate) -> str:
    lead, link = f"{', '.join(unused)} {'is' if len(unused) == 1 else 'are'} left out", search.profile.link
    # Compare with candidates that add an unused device. One that swaps a card for its twin explains nothing.
    others = [c for c in search.feasible if len({s.device.name in unused for s in c.sessions}) == 2]
    best = islice(search.ranked(others, link), len(Mode) + 1)

    def pace(candidate: Candidate) -> Pace:
        return search.sized_paces.get(candidate) or search.pace(candidate, link)

    rival = min(best, key=lambda candidate: pace(candidate).request_seconds, default=None)
    if rival is None:
        return f"{lead}: no split with {'it' if len(unused) == 1 else 'them'} is faster and fits"
    without, together = pace(chosen), pace(rival)
    rates = f"{1 / without.decode:,.1f} tokens/s without, and {1 / together.decode:,.1f} with"
    why = f"{lead}: decode is predicted at {rates}"
    if together.request_seconds >= without.request_seconds:
        slower = f", but prefill at {1 / without.prefill:,.0f} and {1 / together.prefill:,.0f}"
        return why + slower * (together.decode < without.decode)
    if together.request_seconds * rival.handicap < without.request_seconds * chosen.handicap:
        return f"{why}, but that split does not fit"
    if rival.mode is Mode.TENSOR and chosen.mode is not Mode.TENSOR:
        return f"{why}, too small a gain for tensor mode, which gives up one device's bits"
    return f"{why}, too small a gain for more devices"
