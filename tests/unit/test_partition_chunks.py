"""Properties of the cut of one axis, over seeded sizes, granules and ratios."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from rowsplit_partition.chunks import EMPTY, Range, cover, cut, imbalance, line_granule, pitch_bytes
from rowsplit_partition.graph import Axis

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
sizes = st.integers(1, 40) | st.integers(1, 300_000)
granules = st.sampled_from([1, 2, 3, 16, 32, 96, 256])
ratios = st.lists(st.integers(0, 5) | st.floats(1e-6, 1e6), min_size=1, max_size=12).filter(any)


@seeded
@given(sizes, granules, ratios, st.lists(st.floats(-1e4, 1e4), min_size=12, max_size=12))
def test_chunks_tile_the_axis_on_granules_whatever_is_owed(size, granule, ratio, owed):
    parts = cut(size, granule, ratio, owed[: len(ratio)])
    taken = [part for part in parts if part]
    assert (taken[0].start, taken[-1].stop) == (0, size)
    assert all(one.stop == other.start and other.start % granule == 0 for one, other in pairwise(taken))
    assert all(part == EMPTY for part, share in zip(parts, ratio, strict=True) if share == 0)


@seeded
@given(st.integers(1, 5000), granules, ratios)
def test_each_chunk_is_within_a_granule_of_its_share(count, granule, ratio):
    size = count * granule
    for part, share in zip(cut(size, granule, ratio), ratio, strict=True):
        assert abs(len(part) - size * share / sum(ratio)) <= granule


@seeded
@given(st.integers(1, 2000), st.integers(1, 600), st.sampled_from([64, 128]), ratios)
def test_no_cacheline_has_two_writers(size, unit_bytes, line_bytes, ratio):
    pitch, writers = pitch_bytes(size * unit_bytes, line_bytes), {}
    for rank, part in enumerate(cut(size, line_granule(unit_bytes, line_bytes), ratio)):
        for row in range(3 if part else 0):
            for byte in (part.start * unit_bytes, part.stop * unit_bytes - 1):
                assert writers.setdefault((row * pitch + byte) // line_bytes, rank) == rank


@seeded
@given(st.integers(1, 600))
def test_the_line_granule_is_the_least_that_will_do(unit_bytes):
    assert line_granule(unit_bytes) == next(count for count in range(1, 129) if count * unit_bytes % 128 == 0)


@seeded
@given(st.integers(1, 8), st.integers(1, 8), ratios)
def test_query_heads_are_covered_by_exactly_their_kv_heads(kv_heads, fan_out, ratio):
    head = Axis("head", kv_heads * fan_out)
    for part in cut(head.size, 1, ratio):
        covered = cover(part, head, Axis("kv_head", kv_heads, follows=head))
        assert set(range(covered.start, covered.stop)) == {n // fan_out for n in range(part.start, part.stop)}


def test_a_debt_is_made_good():
    assert cut(3, 1, [1, 1], [0.5, -0.5]) == (Range(0, 2), Range(2, 3))
    assert cut(3, 1, [1, 1], [-0.5, 0.5]) == (Range(0, 1), Range(1, 3))


def test_imbalance_is_that_of_the_slowest_session():
    assert imbalance(1024, 256, [1, 0, 1]) == 1
    assert imbalance(768, 256, [1, 1]) == 512 / 384
