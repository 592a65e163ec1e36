"""`rowsplit plan`: the dry run. It reads only the model's header, and what it prints is what a run takes."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import typer

from rowsplit.cli.shared import StreamsFlag, shared_options
from rowsplit.device import Survey
from rowsplit.errors import InputError
from rowsplit.hub.fetch import head_beside
from rowsplit.hub.resolve import resolve_header
from rowsplit.models.draft import build_with_draft
from rowsplit.models.registry import Model
from rowsplit.options import Options
from rowsplit.planning.candidates import Offer
from rowsplit.planning.context import needed_fallback
from rowsplit.planning.cost import PREFILL_TOKENS, CostModel
from rowsplit.planning.cpu_fallback import layers_text
from rowsplit.planning.explain import explained
from rowsplit.planning.memory_budget import size_text
from rowsplit.planning.report import make_report
from rowsplit.planning.search import Search
from rowsplit.progress import say

_BAR_CELLS = 40
_PARTS = (
    *(("weights", "weight", 34), ("KV", "kv", 32), ("scratch", "scratch", 33)),
    *(("runtime", "runtime", 35), ("pool", "pool", 36)),
)
"""A label, the stem of its key, and its colour on a terminal."""
_MARKS, _PLAIN_MARKS = "█▓▒░▚·", "#=+:%."
_SOURCES = {
    "measured": "from measurements of these devices",
    "rig": "from the rig's figures",
    "estimate": "estimated from data sheets, not measured",
    "usual": "from usual figures for such devices, not measured",
}


@shared_options
def plan(
    model: str,
    rig: Annotated[
        str | None,
        typer.Option("--rig", metavar="RIG", help="Plan for a rig file, or for cards like 2x3090,ram=128G."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the rows of each tensor.")] = False,
    no_measure: Annotated[
        bool, typer.Option("--no-measure", help="Use usual figures for a device that is not yet measured.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    depth: Annotated[
        int, typer.Option("--depth", "-d", help="Predict for a context that holds this many tokens.")
    ] = 0,
    streams: StreamsFlag = Options.streams,
    *,
    options: Options,
) -> None:
    """Show the split, whether it fits, and its speed. No weight is read."""
    options = replace(options, streams=streams)
    header, draft = resolve_header(model), options.draft_model
    built = build_with_draft(
        header, resolve_header(draft) if draft else head_beside(header, options), options
    )
    found = dry_run(built, options, rig, measuring=not no_measure, depth=depth, tensors=verbose)
    report = {"model": model, **found}
    if as_json:
        print(json.dumps(report))
    else:
        has_blocks = (sys.stdout.encoding or "").lower().startswith("utf")
        typer.echo("\n".join(report_lines(report, _MARKS if has_blocks else _PLAIN_MARKS)))
    if not report["fits"]:
        raise typer.Exit(1)


def dry_run(
    model: Model,
    options: Options,
    rig: str | None = None,
    *,
    measuring: bool = True,
    depth: int = 0,
    tensors: bool = False,
) -> dict[str, Any]:
    most = options.context or options.kv_tokens or model.trained_context
    if not 0 <= depth < most:
        raise InputError(f"--depth is {depth}; it takes 0 to {most - 1:,}, unless --context is longer.")
    if rig is None:
        from rowsplit.runtime.calibrate.measured_plan import LocalPlanner  # A rig needs no runtime.

        planner = LocalPlanner(model, options, say, measuring=measuring)
        choice, search = planner.choose(predicting=True), planner.search
    else:
        from rowsplit.planning.rig import read_rig  # pydantic is slow to import.

        described = read_rig(rig)
        offer = Offer(options, Survey(described.devices, (f"The rig {rig} stands for this machine.",)))
        search = Search(model, offer, described.profile_for(options.transport), CostModel(model.graph))
        choice = explained(search)
        if options.driver != "auto":
            choice = replace(
                choice, notes=(*choice.notes, "--driver changes nothing, as a rig names its own")
            )
    if fallback := needed_fallback(search, choice):
        return dry_run(fallback, options, rig, measuring=measuring, depth=depth, tensors=tensors)
    if depth >= choice.fit.limits.context:
        options = replace(options, context=min(depth + PREFILL_TOKENS, most))
        return dry_run(model, options, rig, measuring=measuring, depth=depth, tensors=tensors)
    return make_report(search, choice, depth=depth, tensors=tensors)


def report_lines(report: dict[str, Any], marks: str = _MARKS) -> Iterator[str]:
    sessions, token, speed = report["sessions"], report["per_token"], report["predicted"]
    split = f"{report['split']} split of {len(sessions)} sessions over {report['transport']}"
    yield f"model      {report['model']}"
    yield f"split      {split if len(sessions) > 1 else 'none: one session'}"
    yield ""
    width = max(10, *(len(session["name"]) for session in sessions))
    for session in sessions:
        yield from _session_lines(report, session, marks, width)
    for budget in report["memory"]:
        if budget["hosted"]:
            pinned = size_text(sum(s["pinned_bytes"] for s in sessions if s["name"] in budget["hosted"]))
            yield f"{budget['name']:<{width}} host-resident weights: {_use(budget)}, of which {pinned} pinned"
        elif len(budget["sessions"]) > 1:
            yield f"{budget['name']:<{width}} all {len(budget['sessions'])} sessions together: {_use(budget)}"
    yield ""
    pool = f"in a KV pool of {report['kv_tokens']:,}"
    yield f"context    {report['context']:,} tokens, {pool}; {_longest(report)}"
    if tokens := report["prompt_cache"]["tokens"]:
        size = size_text(sum(report["prompt_cache"]["session_bytes"]))
        yield f"           and {tokens:,} in a prompt cache of {size} in host memory"
    if (draft := report["draft"]) and draft["kind"] == "mtp":
        yield f"draft      the model's own head, counted above: weights {size_text(draft['weight_bytes'])}"
    elif draft:
        parts = ", ".join(f"{label} {size_text(draft[f'{key}_bytes'])}" for label, key, _ in _PARTS[:3])
        yield f"draft      counted in {draft['session']}: {parts}"
    exchanges = ", ".join(f"{count} {kind}" for kind, count in token["collectives"].items())
    moved = f"{size_text(token['exchanged_bytes'])} in {token['exchanges']} exchanges ({exchanges})"
    yield f"per token  reads {size_text(token['read_bytes'])}{f', and moves {moved}' if exchanges else ''}"
    if offload := report["offload"]:
        yield f"offload    {_offload_text(offload)}; steps of {report['step_tokens']:,} tokens"
    if report["fits"]:
        overlaps = speed["pipelined_prefill"] > 1.1 * speed["prefill"] and "layer" in report["split"]
        long = f", and up to {_rate(speed['pipelined_prefill'])} pipelined" if overlaps else ""
        deep = f" at a depth of {speed['depth']:,}" if speed["depth"] else ""
        yield f"predicted  decode {_rate(speed['decode'])} tokens/s{deep}, {_SOURCES[speed['figures']]}"
        if offload and offload["expert_cache_bytes"]:
            yield (
                f"           at an assumed hit rate of {offload['assumed_hit_rate']:.0%}; with even "
                f"routing, {offload['even_hit_rate']:.0%} and {_rate(offload['even_decode'])} tokens/s"
            )
        if offload:
            long = "".join(
                f", {_rate(rate)} for {int(n):,}" for n, rate in offload["prefill_by_tokens"].items()
            )
        yield f"           prefill {_rate(speed['prefill'])} tokens/s for {PREFILL_TOKENS} tokens{long}"
        if offload and offload["expert_cache_bytes"]:
            parts = ", ".join(f"{part:.0%}" for part in offload["streamed_experts_by_tokens"].values())
            even = ", ".join(map(_rate, offload["even_prefill_by_tokens"].values()))
            yield f"           if a step fetches {parts} of the experts; with even routing, {even} tokens/s"
    yield from (f"note       {note}" for note in report["notes"])
    if "tensors" in report:
        yield ""
        name_width = max(len(tensor["name"]) for tensor in report["tensors"])
        for tensor in report["tensors"]:
            parts = "  ".join(f"{name} {start}:{stop}" for name, (start, stop) in tensor["parts"].items())
            yield f"{tensor['name']:<{name_width}}  {tensor['type']:<6} {tensor['cut']:<7}  {parts}"
        yield ""
    yield "fits       yes" if report["fits"] else f"fits       no. {report['refusal']}"


def _session_lines(report: dict[str, Any], session: dict[str, Any], marks: str, width: int) -> Iterator[str]:
    budgets = [budget for budget in report["memory"] if session["name"] in budget["sessions"]]
    budget = min(budgets, key=lambda budget: budget["size_bytes"])
    session = {**session, "scratch_bytes": session["scratch_bytes"] - session["pool_bytes"]}
    parts = _PARTS if session["pool_bytes"] else _PARTS[:-1]
    sizes = [session[f"{key}_bytes"] for _, key, _ in parts]
    own = {**budget, "need_bytes": sum(sizes)}
    cells = [max(round(_BAR_CELLS * size / max(sum(sizes), budget["size_bytes"])), 0) for size in sizes]
    cells[0] = max(cells[0], sizes[0] > 0)
    cells[cells.index(max(cells))] -= max(sum(cells) - _BAR_CELLS, 0)
    painted = [(marks[at], colour) for at, (_, _, colour) in enumerate(parts)]
    bar = "".join(
        f"\x1b[{colour}m{mark * n}\x1b[0m" for (mark, colour), n in zip(painted, cells, strict=True)
    )
    held = f", {layers_text(session['layers'], report['layers'])}" if "layer" in report["split"] else ""
    yield f"{session['name']:<{width}} {session['device']}: {session['share']:.1%} of the weights{held}"
    yield f"{'':<{width}} {bar}{marks[-1] * (_BAR_CELLS - sum(cells))}  {_use(own)}"
    yield f"{'':<{width}} " + "  ".join(
        f"\x1b[{colour}m{mark}\x1b[0m {label} {size_text(size)}"
        for (mark, colour), (label, _, _), size in zip(painted, parts, sizes, strict=True)
    )


def _offload_text(offload: dict[str, Any]) -> str:
    cached, experts = size_text(offload["expert_cache_bytes"]), size_text(offload["expert_bytes"])
    cache = f"a cache of {cached} for {experts} of experts; " * bool(offload["expert_bytes"])
    cpu = f", and the CPU at {offload['cpu_bytes_per_second'] / 1e9:.0f}" * (not offload["same_bits"])
    return f"{cache}the link reads at {offload['link_bytes_per_second'] / 1e9:.0f} GB/s{cpu}"


def _longest(report: dict[str, Any]) -> str:
    held, largest, trained = (
        report[key] for key in ("largest_context_of_split", "largest_context", "trained_context")
    )
    whole = f"all {trained:,} that the model was trained for fit"
    if held >= trained or not largest:
        return whole if largest else "none fits"
    another = f", and {whole if largest >= trained else f'{largest:,} fit'} with another"
    return f"this plan holds up to {held:,}{another * (largest > held)}"


def _use(budget: dict[str, Any]) -> str:
    size = budget["size_bytes"] - budget["margin_bytes"]
    short = budget["need_bytes"] - size
    cap, over = " (--memory)" if budget["capped"] else "", f", {size_text(short)} short" if short > 0 else ""
    return f"{size_text(budget['need_bytes'])} of {size_text(size)}{cap}{over}"


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{0 if tokens_per_second >= 100 else 1}f}"
