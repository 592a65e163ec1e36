"""The KV pool: which pages are taken, and which hold a token prefix that can be used again.

A page is free, held by one or more tables, or idle (cached, held by none, and first to go when the free ones
run out). A cached page is full and is never written again. Prefixes match by their tokens, not by a hash.

Layers with a sliding window, and recurrent ones, have small pools of their own, whose slots are attached to
these pages. A prefix is used again only up to a page at which those layers can go on too.

What is evicted from any of the three pools goes to host memory, if there is a prompt cache, and stays a part
of the prefix cache. It is copied back when a sequence matches it.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rowsplit.scheduler.host_cache import HostSlots
from rowsplit.scheduler.slot_pool import SlotPool
from rowsplit.step import NO_STATE, KvCopy, Limits, Snapshot, Span, StateSlots

_Key = tuple[int, tuple[int, ...]]
"""The serial number of the prefix before a page, and the page's tokens."""

_EMPTY_PREFIX = 0
_ON_HOST = -1
_NO_STATE_SLOTS = StateSlots()
PAGES_PER_SNAPSHOT = 4
"""While tokens are drafted, recurrent state is kept for the prefix cache once in so many pages."""


@dataclass(eq=False, slots=True)
class _Cached:
    key: _Key
    page: int
    """_ON_HOST if it is only there."""
    serial: int
    """Names the prefix that ends with this page. A page number could not: those are used again."""


class PageTable:
    """One sequence's pages. It only grows, so a view given to a queued step stays right without a copy."""

    def __init__(self, most_pages: int) -> None:
        self._slots = memoryview(array("i", [0]) * most_pages)
        self.pages = self._slots[:0]
        self.published = 0
        """How many leading pages the cache has seen."""
        self.prefix = _EMPTY_PREFIX
        """The serial number of the prefix in those pages."""
        self.window_pages = array("i")
        """For each of `pages` that a step has reached, its slot in the sliding window's pool."""
        self.behind_window = 0
        """How many leading ones of those have been given up."""
        self.state = self.source = NO_STATE
        """Its own slot for recurrent state, and the one that its next span starts from."""
        self.rollback = NO_STATE
        """While drafts are being checked, the slot that gets the state from before them."""
        self.trail: list[int] = []
        """During rounds, more slots. Any of them or `state` may hold the sequence's state."""
        self.planned = Snapshot()
        """During rounds, the snapshot that one of them is to leave for the prefix cache."""
        self.fork = 0
        """Where its tokens part from a cached prefix. Others may too, so a snapshot is kept there."""
        self.passing: int | None = None
        """The page of its latest snapshot, if that is only worth keeping until the next."""

    @property
    def most_pages(self) -> int:
        return len(self._slots)

    @property
    def may_grow(self) -> bool:
        return len(self.pages) < len(self._slots)

    def append(self, page: int) -> None:
        count = len(self.pages)
        self._slots[count] = page
        self.pages = self._slots[: count + 1]


class PagePool:
    """Allocates KV pages to sequences, and is the prefix cache."""

    def __init__(self, limits: Limits) -> None:
        self.pages = pages = limits.pages
        self.page_tokens = limits.page_tokens
        self._window, self._pages_per_window = limits.window, limits.pages_per_window
        self._most_window_pages = limits.pages_per_window + limits.step_tokens // limits.page_tokens
        self.copies: list[KvCopy] = []
        """To be queued before the next step, and then cleared."""
        self.on_host = HostSlots("pages", limits.prompt_cache.pages, self.copies, self._drop_if_lost)
        self._host_windows = HostSlots[_Cached]("windows", limits.prompt_cache.windows, self.copies)
        self._host_states = HostSlots[_Cached]("states", limits.prompt_cache.states, self.copies)
        self.windows = SlotPool(limits.window_pages, partial(self._save, self._host_windows))
        self.states = SlotPool(limits.states, partial(self._save, self._host_states))
        self._step_states: list[int] = []
        """Snapshots that the step being made reads or writes."""
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._cache: dict[_Key, _Cached] = {}
        self._cached_pages: dict[int, _Cached] = {}
        self._serial = _EMPTY_PREFIX

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def windows_owed(self, table: PageTable) -> int:
        """The pages of the window's pool that a table will take before its window is full."""
        full = min(len(table.pages), table.behind_window + self._pages_per_window)
        return max(full - len(table.window_pages), 0) if self._window else 0

    def open(
        self, tokens: Sequence[int], most_tokens: int, *, reuse: bool, spare: int, windows_owed: int = 0
    ) -> PageTable | None:
        """A table with room for `tokens`, or None if that would leave fewer than `spare` pages available.

        Its first `published` pages hold their KV already. They never include the last token, whose logits
        the caller needs.
        """
        matched = self._match(tokens) if reuse else []
        hits = matched[: self._resumable(matched)]
        if self.states.size and self.states.available < 1 + bool(hits):
            return None
        fresh = self.pages_for(len(tokens)) - len(hits)
        taken = fresh + sum(hit.page in self._idle or hit.page == _ON_HOST for hit in hits)
        if taken + spare > self.available:
            return None
        behind = self._pages_behind(len(hits) * self.page_tokens)
        kept = len(hits) - behind
        wanted = min(fresh, self._most_window_pages - kept) + sum(
            self.windows.is_idle(hit.page) or hit.page not in self.windows for hit in hits[behind:]
        )
        if self._window and wanted + spare + windows_owed > self.windows.available:
            return None
        table = PageTable(self.pages_for(most_tokens))
        windows, states = self._hold(hits, hits[behind:] if self._window else [], hits[-1:])
        for hit in hits:
            table.append(hit.page)
            table.prefix = hit.serial
        table.published = len(hits)
        if self._window:
            table.behind_window = behind
            table.window_pages.extend([0] * behind + windows)
        if self.states.size:
            table.source = states[0] if states else NO_STATE
            table.state, table.fork = self.states.take(), len(matched) * self.page_tokens
        for _ in range(fresh):
            table.append(self._take())
        return table

    def _hold(self, hits: list[_Cached], windows: list[_Cached], states: list[_Cached]) -> list[list[int]]:
        """Hold these pages, and give the pinned slots of the windows and of the states of some of them.

        All is pinned where it lies before anything is brought back, since that evicts other KV.
        """
        for hit in hits:
            if hit.page == _ON_HOST:
                self.on_host.pin(hit)
            else:
                self._idle.pop(hit.page, None)
                self._holders[hit.page] += 1
        attached = [
            (self.windows, self._host_windows, windows),
            (self.states, self._host_states, states if self.states.size else []),
        ]
        slots = {}
        for pool, host, wanted in attached:
            for hit in wanted:
                if hit.page in pool:
                    slots[pool, hit] = pool.pin(hit.page)
                else:
                    host.pin(hit)
        for hit in hits:
            if hit.page == _ON_HOST:
                hit.page = self._take()
                self._cached_pages[hit.page] = hit
                self.on_host.restore(hit, hit.page)
        for pool, host, wanted in attached:
            for hit in wanted:
                if (pool, hit) not in slots:
                    slots[pool, hit] = pool.take(hit.page)
                    host.restore(hit, slots[pool, hit])
        return [[slots[pool, hit] for hit in wanted] for pool, _, wanted in attached]

    def _take(self) -> int:
        """One page, which must be available."""
        if not self._free:
            self._evict(next(iter(self._idle)))
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def begin_step(self) -> bool:
        """Unpin the snapshots of the step before, and say whether there were any."""
        pinned, self._step_states = self._step_states, []
        for slot in pinned:
            self.states.unpin(slot)
        return bool(pinned)

    def slide(self, table: PageTable, position: int) -> bool:
        """Between steps, give up the window's pages that no token from `position` on sees. True if any."""
        before = table.behind_window
        while self._window and table.behind_window < self._pages_behind(position):
            self.windows.unpin(table.window_pages[table.behind_window])
            table.behind_window += 1
        return table.behind_window > before

    def reach(self, table: PageTable, stop: int) -> bool:
        """Give a table all the pages for a span that ends at `stop`, or as many as there are and say so."""
        count = -(-stop // self.page_tokens)
        while len(table.pages) < count and self.available:
            table.append(self._take())
        while self._window and len(table.window_pages) < min(count, len(table.pages)):
            if not self.windows.available:
                return False
            table.window_pages.append(self.windows.take(table.pages[len(table.window_pages)]))
        return len(table.pages) >= count

    def state_slots(
        self, table: PageTable, start: int, stop: int, prompt_tokens: int, *, reuse: bool
    ) -> StateSlots:
        """For a span. With `reuse` it leaves a snapshot at the end of a page, if there is a slot for one."""
        if not self.states.size:
            return _NO_STATE_SLOTS
        source, table.source = table.source, table.state
        if source not in (NO_STATE, table.state):
            self._step_states.append(source)
        # The longest prefix that a repeat of this prompt could reuse, since its last token is computed again.
        most = (prompt_tokens - 1) // self.page_tokens * self.page_tokens
        edge = most if start < most <= stop else stop // self.page_tokens * self.page_tokens
        if not reuse or edge <= start or not self.states.available:
            return StateSlots(source, table.state)
        page = table.pages[edge // self.page_tokens - 1]
        self._step_states.append(self.states.take(page))
        if table.passing is not None:
            self.states.demote(table.passing)
        table.passing = None if edge in (most, table.fork) else page
        return StateSlots(source, table.state, self._step_states[-1], edge - start)

    def scratch_state(self) -> int:
        """A slot for recurrent state until the next `begin_step`, or NO_STATE if there is none to spare."""
        if not self.states.available:
            return NO_STATE
        self._step_states.append(self.states.take())
        return self._step_states[-1]

    def settle(self, table: PageTable, *, roll_back: bool) -> None:
        """After drafts, go on from the state that holds them all, or else from the one that holds none."""
        if roll_back:
            table.state, table.rollback = table.rollback, table.state
        self.states.unpin(table.rollback)
        table.source, table.rollback = table.state, NO_STATE

    def trail(self, table: PageTable, drafts: int) -> bool:
        """Give a table a slot for the recurrent state before each of so many drafts, if there are any."""
        while self.states.size and len(table.trail) < drafts:
            if not self.states.available:
                return False
            table.trail.append(self.states.take())
        return True

    def trail_slots(self, table: PageTable, drafts: int) -> StateSlots:
        """For a round's check of so many drafts."""
        if not self.states.size:
            return _NO_STATE_SLOTS
        if not drafts:
            return StateSlots(NO_STATE, table.state)
        return StateSlots(NO_STATE, table.state, table.trail[0], 1, tuple(table.trail[1:drafts]))

    def plan_snapshot(self, table: PageTable, start: int, stop: int) -> None:
        """Plan one, if one is due after `start`, which no earlier round can have passed, and up to `stop`."""
        edge = stop - stop % (PAGES_PER_SNAPSHOT * self.page_tokens)
        if edge > start and self.states.available and not table.planned.tokens:
            table.planned = Snapshot(edge, self.states.take(table.pages[edge // self.page_tokens - 1]))

    def move_on(self, table: PageTable, position: int, source: int) -> None:
        """A round has left the state before `position` in the slot `source`."""
        edge, slot = table.planned
        if table.source not in (table.state, slot, *table.trail):
            # The rounds began from a snapshot.
            self.states.unpin(table.source)
        table.source = source
        if 0 < edge < position:
            self._keep_planned(table)
            self.states.unpin(slot)

    def end_rounds(self, table: PageTable, position: int) -> None:
        """Give back the slots that only rounds need."""
        if table.source in table.trail:
            table.trail[table.trail.index(table.source)], table.state = table.state, table.source
        while table.trail:
            self.states.unpin(table.trail.pop())
        edge, slot = table.planned
        if edge > position:
            self.states.detach(table.pages[edge // self.page_tokens - 1])
            self.states.unpin(slot)
            table.planned = Snapshot()
        elif edge:
            # It is the source, and so stays pinned until the next span has read it.
            self._keep_planned(table)

    def _keep_planned(self, table: PageTable) -> None:
        if table.passing is not None:
            self.states.demote(table.passing)
        table.passing = table.pages[table.planned.tokens // self.page_tokens - 1]
        table.planned = Snapshot()

    def span(
        self,
        table: PageTable,
        tokens: Sequence[int],
        position: int,
        outputs: int,
        state_slots: StateSlots = _NO_STATE_SLOTS,
    ) -> Span:
        window_pages = table.window_pages if self._window else None
        return Span(tokens, position, table.pages, outputs, window_pages, state_slots)

    def publish(self, table: PageTable, tokens: Sequence[int], stop: int) -> None:
        """Cache the pages that the tokens before `stop` fill. Their KV must be known to be sound."""
        while table.published < stop // self.page_tokens:
            key = self._key(table.prefix, tokens, table.published)
            page, known = table.pages[table.published], self._cache.get(key)
            if known is None:
                self._serial += 1
                self._cache[key] = self._cached_pages[page] = _Cached(key, page, self._serial)
            elif known.page == _ON_HOST:
                known.page, self._cached_pages[page] = page, known
            elif any(page in pool and known.page not in pool for pool in (self.windows, self.states)):
                self._forget(known.page)
                known.page, self._cached_pages[page] = page, known
            table.prefix = self._cache[key].serial
            table.published += 1

    def release(self, table: PageTable) -> None:
        """Give the pages back. Steps run in order, so one still queued on them ends before the next user."""
        for slot in {table.source, table.state, table.rollback, table.planned.slot, *table.trail} - {
            NO_STATE
        }:
            self.states.unpin(slot)
        # Last page first, so that eviction shortens a cached prefix from its end.
        for slot in reversed(table.window_pages[table.behind_window :]):
            self.windows.unpin(slot)
        for page in reversed(table.pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._cached_pages:
                self._idle[page] = None
            else:
                self._discard(page)

    def _save(self, host: HostSlots[_Cached], page: int, slot: int) -> None:
        if page in self._cached_pages:
            host.save(self._cached_pages[page], slot)

    def _evict(self, page: int) -> None:
        """Free an idle page, and keep what it held in host memory if there is room."""
        cached = self._cached_pages[page]
        self.on_host.save(cached, page)
        if cached in self.on_host:
            self.windows.evict(page)
            self.states.evict(page)
        self._forget(page)
        cached.page = _ON_HOST
        self._drop_if_lost(cached)

    def _drop_if_lost(self, cached: _Cached) -> None:
        if cached.page == _ON_HOST and cached not in self.on_host:
            del self._cache[cached.key]
            self._host_windows.drop(cached)
            self._host_states.drop(cached)

    def _forget(self, page: int) -> None:
        """The page no longer stands for its entry in the cache."""
        del self._cached_pages[page]
        if page in self._idle:
            del self._idle[page]
            self._discard(page)

    def _discard(self, page: int) -> None:
        self.windows.detach(page)
        self.states.detach(page)
        self._free.append(page)

    def _pages_behind(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self.page_tokens

    def _resumable(self, hits: Sequence[_Cached]) -> int:
        """The most of these pages after which every layer has what it needs."""
        found = last_gap = 0
        for count, hit in enumerate(hits, 1):
            if self._window and hit.page not in self.windows and hit not in self._host_windows:
                last_gap = count
            sees_gap = last_gap > self._pages_behind(count * self.page_tokens)
            if not sees_gap and (not self.states.size or hit.page in self.states or hit in self._host_states):
                found = count
        return found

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
