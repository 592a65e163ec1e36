"""How a host's RAM is divided among the GPUs that keep weights in it."""

import random

from rowsplit.planning.host_shares import Claim, divide_ram

EXPERTS, DENSE = [100] * 6, [10, 10, 4, 4]


def test_with_room_every_wanted_bundle_leaves_and_no_dense_one_that_is_not_needed():
    claims = [Claim(EXPERTS + DENSE, wanted=6, need_bytes=need) for need in (50, 615)]
    assert divide_ram(claims, 10_000) == [[*range(6)], [*range(8)]]


def test_needs_come_before_wishes_and_what_is_left_evens_the_shares():
    claims = [Claim(EXPERTS, wanted=6, need_bytes=need) for need in (0, 450)]
    assert [list(map(len, divide_ram(claims, ram))) for ram in (500, 799, 1100)] == [[0, 5], [2, 5], [6, 5]]


def test_small_bundles_meet_a_need_for_which_another_large_one_has_no_room():
    assert divide_ram([Claim(EXPERTS + DENSE, wanted=6, need_bytes=213)], 250) == [[0, 1, 6, 8]]


def test_forced_bundles_leave_though_ram_cannot_hold_them():
    assert divide_ram([Claim(EXPERTS + DENSE, forced=6, wanted=6, need_bytes=610)], 300) == [[*range(6)]]


def test_ram_is_never_overrun_and_needs_are_met_where_whole_bundles_can_meet_them():
    rng = random.Random(0)
    for _ in range(500):
        claims = []
        for _ in range(rng.randint(1, 4)):
            sizes = [rng.randint(50, 100)] * rng.randint(0, 8) + [rng.randint(1, 9) for _ in range(6)]
            claims.append(Claim(sizes, 0, len(sizes) - 6, rng.uniform(-50, sum(sizes))))
        ram = rng.uniform(0, 400 * len(claims))
        shares = divide_ram(claims, ram)
        held = [claim.bytes_of(share) for claim, share in zip(claims, shares, strict=True)]
        assert sum(held) <= ram and all(len(set(share)) == len(share) for share in shares)
        if sum(max(claim.need_bytes, 0) + max(claim.sizes) for claim in claims) <= ram:
            assert all(own >= claim.need_bytes for own, claim in zip(held, claims, strict=True))
