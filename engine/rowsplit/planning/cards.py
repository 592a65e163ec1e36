"""Turns a list of cards, like `2x3090,ram=128G,link=pcie4x8`, into the tables of a rig file.

The figures are estimates: those of cards.csv, from the makers' data sheets, times what rowsplit reaches of
such a peak.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

from rowsplit.errors import InputError
from rowsplit.nvidia import DATA_CENTRE
from rowsplit.options import size_bytes

_MOST_CARDS = 16
_USUAL_RAM_BYTES = 64 << 30
_SYSTEM_BYTES = 2 << 30
"""Of the RAM, for the operating system and a desktop."""
_LANE_GB_S = {3: 0.78, 4: 1.55, 5: 3.1}
"""What a copy from pinned memory reaches on one lane of each generation of PCIe."""
_CUDA_REACH, _OPENCL_REACH = (0.9, 0.5), (0.6, 0.25)
"""Of the peak bandwidth and FLOP/s. The first is an H100's, rounded down; the second is assumed."""
_DESKTOP_CPU = {"name": "cpu0", "label": "16-core CPU", "bandwidth_gb_s": 60, "tflop_s": 1.5}


@dataclass(frozen=True)
class Card:
    """A row of cards.csv."""

    label: str
    memory_bytes: int
    gb_s: float
    tflop_s: float
    """In 16 bits with 32-bit sums on NVIDIA's tensor cores, and in 32 bits on others."""
    units: int
    sm: int
    pcie: int
    """The generation; 0 for a box whose GPU has unified memory."""
    lanes: int
    nvlink_gb_s: float
    """One way; 0 if it has none."""


def known_cards() -> dict[str, Card]:
    _, *rows = csv.reader((files(__package__) / "cards.csv").read_text().splitlines())
    return {
        name: Card(
            label,
            size_bytes(size),
            float(rate),
            float(flops),
            int(units),
            int(sm),
            int(pcie),
            int(lanes),
            float(nv),
        )
        for name, label, size, rate, flops, units, sm, pcie, lanes, nv in rows
    }


def rig_tables(text: str, examples: Sequence[str]) -> dict[str, Any]:
    """`examples` are named in a refusal."""
    cards, ram_bytes, link = _parsed(text, examples)
    generation, lanes = (int(link[4]), int(link[6:] or 16)) if link.startswith("pcie") else (5, 16)
    ram_bytes = ram_bytes or (_USUAL_RAM_BYTES if cards[0].pcie else cards[0].memory_bytes)
    ram_bytes -= min(_SYSTEM_BYTES, ram_bytes // 8)
    devices: list[dict[str, Any]] = []
    for number, card in enumerate(cards):
        of_bandwidth, of_flops = _CUDA_REACH if card.sm >= 75 else _OPENCL_REACH
        if not card.pcie:
            card = replace(card, memory_bytes=ram_bytes)
        host_link = (
            _LANE_GB_S[min(generation, card.pcie)] * min(lanes, card.lanes) if card.pcie else card.gb_s / 2
        )
        devices.append(
            {
                "name": f"gpu{number}",
                "label": card.label,
                "driver": "cuda" if card.sm >= 75 else "opencl",
                "memory": f"{card.memory_bytes}B",
                "bandwidth_gb_s": of_bandwidth * card.gb_s,
                # Only Ampere and later have rowsplit's tensor-core kernels.
                "tflop_s": (of_flops if card.sm != 75 else of_flops / 8) * card.tflop_s,
                "units": card.units,
                "sm": card.sm,
                "unified_memory": not card.pcie,
                "host_link_gb_s": host_link,
            }
        )
    names = [device["name"] for device in devices]
    slowest = min(device["host_link_gb_s"] for device in devices)
    # Without NVLink, count on no peer access: a byte goes up one card's link and down another's.
    links = [{"between": names, "latency_us": 14, "bandwidth_gb_s": slowest / 2}] * (len(names) > 1)
    if link == "nvlink":
        # Only data-centre cards are joined by a switch. A bridge joins two.
        size = len(names) if all(card.sm in DATA_CENTRE for card in cards) else 2
        rate = 0.7 * min(card.nvlink_gb_s for card in cards)
        joined = [names[at : at + size] for at in range(0, len(names) - 1, size)]
        links[:0] = [{"between": each, "latency_us": 5, "bandwidth_gb_s": rate} for each in joined]
    links.append({"between": [*names, "cpu0"], "latency_us": 60, "bandwidth_gb_s": slowest / 2})
    return {
        "device": [*devices, {**_DESKTOP_CPU, "memory": f"{ram_bytes}B"}],
        "link": links,
    }


def _parsed(text: str, examples: Sequence[str]) -> tuple[list[Card], int, str]:
    known, cards, ram_bytes, link = known_cards(), list[Card](), 0, ""
    for word in filter(
        None, re.split("[,+]", re.sub(r"[\s_-]", "", text.lower()).replace("\N{MULTIPLICATION SIGN}", "x"))
    ):
        card = re.fullmatch(
            r"(?:([1-9]\d?)x)?(?:nvidia|geforce|amd|radeon|intel|dgx|rtx|gtx|rx|arc)*(\w+)", word
        )
        if card and card[2] in known:
            cards += [known[card[2]]] * int(card[1] or 1)
        elif named := re.fullmatch(
            r"(?:link[=:])?(nvlink|pcie[345](?:x(?:1|2|4|8|16))?)", word.replace(".0x", "x")
        ):
            link = named[1]
        elif size := re.fullmatch(r"(?:ram[=:])?([1-9]\d{0,4}(?:\.\d+)?[gt]i?b?)(?:ram)?", word):
            ram_bytes = size_bytes(size[1])
        else:
            raise InputError(
                f"--rig has {word!r:.40}, which is no file or card; it takes a TOML file, one of "
                f"{', '.join(examples)}, or cards with the RAM and the link, like "
                f"2x3090,ram=128G,link=pcie4x8 (or nvlink). The cards are {', '.join(known)}."
            )
    if not 1 <= len(cards) <= _MOST_CARDS:
        raise InputError(f"--rig {text!r:.60} has {len(cards)} cards; name from 1 to {_MOST_CARDS}.")
    if len(cards) > 1 and (box := next((card for card in cards if not card.pcie), None)):
        raise InputError(f"The {box.label} is a whole machine; for several, write a rig file with hosts.")
    if link == "nvlink" and (plain := next((card for card in cards if not card.nvlink_gb_s), None)):
        raise InputError(f"The {plain.label} has no NVLink; give a link like pcie4x16, or none.")
    return cards, ram_bytes, link
