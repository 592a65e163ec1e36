"""The KV pool: which pages are taken, and which hold a token prefix that can be used again.

A page is free, held by one or more tables, or idle (cached, held by none, and first to go when the free ones
run out). A cached page is full and is never written again. Prefixes match by their tokens, not by a hash.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

_Key = tuple[int, tuple[int, ...]]
"""The serial number of the prefix before a page, and the page's tokens."""

_EMPTY_PREFIX = 0


@dataclass(frozen=True, slots=True)
class _Cached:
    page: int
    serial: int
    """Names the prefix that ends with this page. A page number could not: those are used again."""


class PageTable:
    """One sequence's pages. It only grows, so a view given to a queued step stays right without a copy."""

    __slots__ = ("_slots", "pages", "prefix", "published")

    def __init__(self, most_pages: int) -> None:
        self._slots = memoryview(array("i", [0]) * most_pages)
        self.pages = self._slots[:0]
        self.published = 0
        """How many leading pages the cache has seen."""
        self.prefix = _EMPTY_PREFIX
        """The serial number of the prefix in those pages."""

    @property
    def may_grow(self) -> bool:
        return len(self.pages) < len(self._slots)

    def append(self, page: int) -> None:
        count = len(self.pages)
        self._slots[count] = page
        self.pages = self._slots[: count + 1]


class PagePool:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._cache: dict[_Key, _Cached] = {}
        self._keys: dict[int, _Key] = {}
        self._serial = _EMPTY_PREFIX

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def open(self, tokens: Sequence[int], most_tokens: int, *, reuse: bool, spare: int) -> PageTable | None:
        """A table with room for `tokens`, or None if that would leave fewer than `spare` pages available.

        Its first `published` pages hold their KV already. They never include the last token, whose logits
        the caller needs.
        """
        hits = self._match(tokens) if reuse else []
        fresh = self.pages_for(len(tokens)) - len(hits)
        if fresh + sum(hit.page in self._idle for hit in hits) + spare > self.available:
            return None
        table = PageTable(self.pages_for(most_tokens))
        for hit in hits:
            self._idle.pop(hit.page, None)
            self._holders[hit.page] += 1
            table.append(hit.page)
            table.prefix = hit.serial
        table.published = len(hits)
        for _ in range(fresh):
            self.grow(table)
        return table

    def grow(self, table: PageTable) -> None:
        """Add one page, which must be available."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._cache[self._keys.pop(page)]
        self._holders[page] = 1
        table.append(page)

    def publish(self, table: PageTable, tokens: Sequence[int]) -> None:
        """Cache the pages that `tokens` fill. Their KV must be known to be sound."""
        while table.published < len(tokens) // self.page_tokens:
            key = self._key(table.prefix, tokens, table.published)
            if key not in self._cache:
                page = table.pages[table.published]
                self._serial += 1
                self._cache[key] = _Cached(page, self._serial)
                self._keys[page] = key
            table.prefix = self._cache[key].serial
            table.published += 1

    def release(self, table: PageTable) -> None:
        """Give the pages back. Steps run in order, so one still queued on them ends before the next user."""
        # Last page first, so that eviction shortens a cached prefix from its end.
        for page in reversed(table.pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

    def _key(self, prefix: int, tokens: Sequence[int], index: int) -> _Key:
        return prefix, tuple(tokens[index * self.page_tokens : (index + 1) * self.page_tokens])

    def _match(self, tokens: Sequence[int]) -> list[_Cached]:
        hits = []
        prefix = _EMPTY_PREFIX
        for index in range((len(tokens) - 1) // self.page_tokens):
            hit = self._cache.get(self._key(prefix, tokens, index))
            if hit is None:
                break
            hits.append(hit)
            prefix = hit.serial
        return hits
