"""Contexts that take another split: a longer default where it costs little, and the longest that fits."""

from dataclasses import replace
from math import isqrt

from rowsplit.models.registry import Model
from rowsplit.ops.common.step_metadata import PAGE_TOKENS
from rowsplit.planning.cost import Pace
from rowsplit.planning.memory_fit import DEFAULT_CONTEXTS, LEAST_CONTEXT, needed_context
from rowsplit.planning.prediction import Predictor
from rowsplit.planning.search import Choice, Search

_LEAST_SPEED = 0.9
"""What a longer default must keep of the speed of decode, and of a whole request."""
_MOST_TRIES = 6
_NEAR = 1.1
"""The search for the longest context ends within this factor of one that does not fit."""


def needed_fallback(search: Search, choice: Choice) -> Model | None:
    """The model without its prediction head, if nobody asked for that and it leaves too little room."""
    model, fit = search.model, choice.fit
    is_short = fit.limits.context < needed_context(model, search.offer.options)
    return model.fallback if is_short or not fit.fits else None


def with_default_context(search: Search) -> tuple[Search, Choice]:
    """The choice for the longest default context that is worth its cost, and the search that made it."""
    choice, options = search.choose(), search.offer.options
    if options.context or options.kv_tokens:
        return search, choice
    if not choice.fit.holds(needed_context(search.model, options)):
        # A model with a fallback is planned again as that, so its short context is not worth a search.
        return (search, choice) if search.model.fallback else _with_short_context(search, choice)
    contexts = dict.fromkeys(min(most, search.model.trained_context) for most in DEFAULT_CONTEXTS)
    longer = [context for context in contexts if context > choice.fit.limits.context]
    if not longer:
        return search, choice
    pace, predicted, too_slow = search.best_pace(), Predictor(choice.fit).pace(), []
    for context in longer:
        other = search.at(context)
        if pace is None or (estimate := other.best_pace()) is None:
            continue
        # The estimate is rough, so it only rules out what is clearly too slow.
        rival = other.choose() if _kept(pace, estimate) > _LEAST_SPEED - 0.1 else None
        if rival is None or _kept(predicted, Predictor(rival.fit).pace()) < _LEAST_SPEED:
            too_slow.append(context)
        elif rival.fit.fits and rival.fit.limits.context >= context:
            search, choice = other, rival
            break
    if too_slow:
        note = f"a context of {too_slow[-1]:,} would cost over a tenth of the speed; --context asks for it"
        choice = replace(choice, notes=(*choice.notes, note))
    return search, choice


def _with_short_context(search: Search, choice: Choice) -> tuple[Search, Choice]:
    """Where no split holds a useful context, another may still hold more than the one that came nearest."""
    context = largest_context(search, choice) // LEAST_CONTEXT * LEAST_CONTEXT
    if context > (choice.fit.limits.context if choice.fit.fits else 0):
        other = search.at(context, fixed=True)
        if (rival := other.choose()).fit.fits:
            return other, rival
    return search, choice


def _kept(before: Pace, after: Pace) -> float:
    return min(before.decode / after.decode, before.request_seconds / after.request_seconds)


def largest_context(search: Search, choice: Choice) -> int:
    """The longest context for which a plan was found to fit, with any split that the options allow."""
    held = choice.fit.largest_context
    context = too_long = max(search.model.trained_context, search.offer.options.context or 0)
    for _ in range(_MOST_TRIES):
        if context <= held:
            break
        fit = search.at(context, fixed=True).choose(first_fit=True).fit
        held, too_long = (context, too_long) if fit.fits else (held, context)
        # What comes nearest to fitting is often the roomiest split, so its own limit is worth a try.
        is_hint = not fit.fits and held < fit.largest_context < too_long
        context = fit.largest_context if is_hint else _between(search, held, too_long)
    return held


def _between(search: Search, held: int, too_long: int) -> int:
    """A context between the two that seems to fit, or 0."""
    least = max(held, LEAST_CONTEXT)
    while too_long > _NEAR * least:
        context = isqrt(least * too_long) // PAGE_TOKENS * PAGE_TOKENS
        if search.at(context, fixed=True).feasible:
            return context
        too_long = context
    return 0
