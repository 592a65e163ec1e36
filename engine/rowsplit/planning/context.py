"""Contexts that take another split: a longer default where it costs little, and the longest that fits."""

from dataclasses import replace

from rowsplit.planning.memory_fit import DEFAULT_CONTEXTS
from rowsplit.planning.prediction import Predictor
from rowsplit.planning.search import Choice, Search

_LEAST_SPEED = 0.9
"""What a longer default must keep of the decode speed."""
_MOST_TRIES = 4


def with_default_context(search: Search) -> tuple[Search, Choice]:
    """The choice for the longest default context that is worth its cost, and the search that made it."""
    choice, options = search.choose(), search.offer.options
    contexts = dict.fromkeys(min(most, search.model.trained_context) for most in DEFAULT_CONTEXTS)
    longer = [context for context in contexts if context > choice.fit.limits.context]
    if options.context or options.kv_tokens or not longer or not choice.fit.fits:
        return search, choice
    pace, speed, too_slow = search.best_pace(), Predictor(choice.fit).decode(), []
    for context in longer:
        other = search.at(context)
        if pace is None or (estimate := other.best_pace()) is None:
            continue
        # The estimate is rough, so it only rules out what is clearly too slow.
        rival = other.choose() if pace.decode / estimate.decode > _LEAST_SPEED - 0.1 else None
        if rival is None or Predictor(rival.fit).decode() < _LEAST_SPEED * speed:
            too_slow.append(context)
        elif rival.fit.fits and rival.fit.limits.context >= context:
            search, choice = other, rival
            break
    if too_slow:
        note = f"a context of {too_slow[-1]:,} would cost over a tenth of the speed; --context asks for it"
        choice = replace(choice, notes=(*choice.notes, note))
    return search, choice


def largest_context(search: Search, choice: Choice) -> int:
    """The longest context for which a plan was found to fit, with any split that the options allow."""
    held = choice.fit.largest_context
    context = max(search.model.trained_context, search.offer.options.context or 0)
    for _ in range(_MOST_TRIES):
        if context <= held:
            break
        fit = search.at(context, fixed=True).choose().fit
        if fit.fits:
            return context
        # What comes nearest to fitting is the roomiest split, so its own limit is the next thing to try.
        context = fit.largest_context
    return held
