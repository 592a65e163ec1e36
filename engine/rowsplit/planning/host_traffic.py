"""What host-resident weights add to a step: the bytes that a GPU lacks, over its link and the CPU."""

from dataclasses import dataclass
from math import comb, isfinite

from rowsplit.lower.offload.spec import SMALL_STEP_ROWS, HostSpeeds
from rowsplit.planning.routing import Routing

_MATMUL_SECONDS = {True: 15e-6, False: 80e-6}
"""What a host-resident matmul costs besides its bytes: with pinned memory, and with the host in between."""
_LOOK_UP_SECONDS = 10e-6
"""The seven small kernels that a layer of cached experts runs even if it misses none."""
_UNFORESEEN_PART = 0.25
"""Experts that were not fetched ahead keep a large step waiting. This part fits an H100's prefills."""
_FLOPS_PER_BYTE = 2 * 8 / 4.5
"""For one token, in a file of about four bits a weight."""


@dataclass(frozen=True)
class HostTraffic:
    """Of one group of sessions, all together."""

    speeds: HostSpeeds
    """The CPU's rate is 0 if it does not help."""
    pinned: bool
    pool_bytes: float
    """What can hold copies during decode."""
    dense_bytes: float = 0.0
    dense_matmuls: int = 0
    expert_bytes: float = 0.0
    expert_layers: int = 0
    experts: int = 1
    used: int = 1
    cache_bytes: float = float("inf")
    """The most of the pool that may hold experts."""
    even: bool = False
    """Whether to assume that no expert is favoured, and not the usual routing of a trained model."""

    @property
    def cached_bytes(self) -> float:
        """Of experts."""
        return min(self.pool_bytes - self._copied_bytes, self.cache_bytes, self.expert_bytes)

    @property
    def _copied_bytes(self) -> float:
        """Of dense matrices. They come first in the pool, but for a cache whose size the user has fixed."""
        fixed = min(self.cache_bytes, self.expert_bytes) if isfinite(self.cache_bytes) else 0.0
        return min(self.dense_bytes, max(self.pool_bytes - fixed, 0.0))

    @property
    def routing(self) -> Routing:
        return Routing(self.experts, self.used) if self.even else Routing.usual(self.experts, self.used)

    @property
    def even_hit_rate(self) -> float:
        """If every expert were equally likely."""
        return self.cached_bytes / self.expert_bytes if self.expert_bytes else 1.0

    @property
    def hit_rate(self) -> float:
        return self.routing.hit_rate(self.even_hit_rate)

    def decode_seconds(self, hit_rate: float) -> float:
        link, cpu = self.speeds.link_bytes_per_second, self.speeds.cpu_bytes_per_second
        overhead, missed = _MATMUL_SECONDS[self.pinned], self.dense_bytes - self._copied_bytes
        # Unless memory is pinned, the CPU and the link take turns.
        seconds = missed / (link + cpu if self.pinned else max(link, cpu))
        seconds += overhead * self.dense_matmuls * missed / (self.dense_bytes or 1)
        if not self.expert_layers:
            return seconds
        size, used = self.expert_bytes / self.expert_layers / self.experts, self.used
        # A layer's experts are two matmuls, which pay the overhead only if they have to wait for an expert.
        if self.pinned:
            layer = _LOOK_UP_SECONDS
            for misses in range(1, used + 1):
                chance = comb(used, misses) * (1 - hit_rate) ** misses * hit_rate ** (used - misses)
                layer += chance * (size * _whole_experts(misses, link, cpu) + 2 * overhead)
        else:
            layer = size * (used / cpu if cpu else self.experts / link) + 2 * overhead
        return seconds + self.expert_layers * layer

    def stream_seconds(self, tokens: int, borrowed_bytes: float) -> float:
        """The host's time in a step of a prompt, which takes `borrowed_bytes` of the pool for its scratch."""
        kept = min(max(self.pool_bytes - borrowed_bytes, 0.0), self._copied_bytes)
        # Copies that the step overwrites cross twice: for their use, and to be put back.
        dense = self.dense_bytes - kept + self._copied_bytes - kept
        experts = self.streamed_expert_bytes(tokens, borrowed_bytes)
        rows_per_expert = max(tokens * self.used / self.experts, 1)
        return dense / self._rate(tokens, tokens) + experts / self._rate(tokens, rows_per_expert)

    def exposed_part(self, tokens: int) -> float:
        """Of the shorter of a step's arithmetic and its `stream_seconds`, what the longer does not hide."""
        if tokens <= SMALL_STEP_ROWS:
            return 1.0
        return _UNFORESEEN_PART if self.pinned and self.expert_bytes else 0.0

    def _rate(self, tokens: int, rows: float) -> float:
        """Bytes a second, of matrices that each multiply so many rows. The CPU helps only in small steps."""
        link = self.speeds.link_bytes_per_second
        if tokens > SMALL_STEP_ROWS or not self.speeds.cpu_bytes_per_second:
            return link
        cpu = 1 / self.speeds.cpu_seconds(1, _FLOPS_PER_BYTE * rows)
        return link + cpu if self.pinned else max(link, cpu)

    def streamed_expert_bytes(self, tokens: int, borrowed_bytes: float) -> float:
        """Those that such a step needs and does not find in what is left of the cache."""
        if not self.pinned or not self.expert_bytes:
            return self.expert_bytes
        cached = min(self.cached_bytes, max(self.pool_bytes - borrowed_bytes - self._copied_bytes, 0.0))
        return (self.expert_bytes - cached) * self.routing.needed(cached / self.expert_bytes, tokens)


def _whole_experts(count: int, link: float, cpu: float) -> float:
    """Seconds per byte of one expert, when `count` are divided between the link and the CPU."""
    return min(max(n / link, (count - n) / cpu) for n in range(count + 1)) if cpu else count / link
