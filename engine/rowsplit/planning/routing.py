"""What predictions assume of a router: how unevenly it spreads tokens over a layer's experts.

One curve serves decode and prefill. Rank the experts by how often they are used; then the first fraction f of
them gets 1 - (1 - f)^skew of the uses. A skew of 1 favours no expert. docs/offload.md has the evidence.
"""

from dataclasses import dataclass

_SKEW_POWER, _MOST_SKEW = 0.6, 5.0
"""The power gives the hits of our eviction rule on the recorded routing of granite-3.1-1b-a400m, which uses 8
of 32 experts. The limit gives the hits that are reported for Qwen3-30B-A3B, which uses 8 of 128."""
_STRIPS = 32
"""The experts' ranks are integrated over in so many steps."""


@dataclass(frozen=True)
class Routing:
    """Each token uses `used` of a layer's `experts`."""

    experts: int
    used: int
    skew: float = 1.0

    @classmethod
    def usual(cls, experts: int, used: int) -> "Routing":
        """Of a trained model: the more experts for each that is used, the more a few are favoured."""
        return cls(experts, used, min((experts / used) ** _SKEW_POWER, _MOST_SKEW))

    def hit_rate(self, cached: float) -> float:
        """Of a cache that holds this fraction of the experts, and the most used ones."""
        return float(1 - (1 - cached) ** self.skew)

    def needed(self, cached: float, tokens: int) -> float:
        """Of the experts that such a cache lacks, the fraction that any of so many tokens uses."""
        # The curve's slope at a rank is how much more often than the average that expert is used.
        places = ((1 - cached) * (strip + 0.5) / _STRIPS for strip in range(_STRIPS))
        chances = (self.used / self.experts * self.skew * place ** (self.skew - 1) for place in places)
        return float(sum(1 - (1 - chance) ** tokens for chance in chances) / _STRIPS)
