"""Carries the spellings of control tokens through a chat template as plain text.

The first character of each spelling is swapped for a stand-in before rendering and swapped back after
the template's own control tokens are cut out. Invariant: no masked string holds a control token's
spelling, or ends in the start of one that the next string could finish.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rowsplit.errors import InputError
from rowsplit.text.stream import unfinished_start
from rowsplit.text.vocabulary import Vocabulary

# Rare ideographs: they have no case, are not white space, and `repr` and JSON leave them as they are.
_STAND_INS = range(0x20000, 0x2A6D7)


class ControlMask:
    """The mask for one rendering of `values` by the template `source`."""

    def __init__(self, vocabulary: Vocabulary, source: str, values: Any) -> None:
        self._vocabulary = vocabulary
        self._taken = set(source).union(*_strings(values))
        self._stand_ins: dict[str, str] = {}
        self._openers = {spelling[0] for spelling in vocabulary.controls}
        self._longest = max(map(len, vocabulary.controls), default=0)

    def hide(self, value: Any) -> Any:
        """A copy of `value` with every string in it masked, keys included."""
        if isinstance(value, str):
            return self._hide_text(value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        for original, stand_in in self._stand_ins.items():
            # The second form is what `tojson(ensure_ascii=true)` makes of it.
            text = text.replace(stand_in, original)
            text = text.replace(json.dumps(stand_in)[1:-1], json.dumps(original)[1:-1])
        return text

    def _hide_text(self, text: str) -> str:
        for spelling in self._vocabulary.controls_in(text):
            # A lookahead, since two occurrences may overlap.
            opening = f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})"
            text = re.sub(opening, self._stand_in(spelling[0]), text)
        # Templates trim the parts of a message and join them.
        body = text.rstrip()
        while not self._openers.isdisjoint(body[-self._longest :]):
            start = unfinished_start(body, self._vocabulary.controls)
            if start == len(body):
                break
            body = body[:start] + self._stand_in(body[start]) + body[start + 1 :]
        return body + text[len(body) :]

    def _stand_in(self, original: str) -> str:
        if original not in self._stand_ins:
            free = next((char for char in map(chr, _STAND_INS) if char not in self._taken), None)
            if free is None:
                raise InputError("The messages hold every character of CJK Extension B; leave some out.")
            self._taken.add(free)
            self._stand_ins[original] = free
        return self._stand_ins[original]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
