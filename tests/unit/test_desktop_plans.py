"""Plans that must hold on a desktop: free and unified memory, contexts, depth, and lists of cards."""

from dataclasses import replace

import pytest

from described_hardware import CPU, GIB, card, names
from rowsplit.cli.plan import dry_run, report_lines
from rowsplit.device import NO_SPARE_THREADS, Survey
from rowsplit.options import Options
from rowsplit.planning.candidates import Offer
from rowsplit.planning.cards import known_cards
from rowsplit.planning.cost import CostModel
from rowsplit.planning.explain import explained
from rowsplit.planning.hardware import typical_profile
from rowsplit.planning.memory_budget import MARGIN_BYTES
from rowsplit.planning.rig import read_rig
from rowsplit.planning.search import Search
from rowsplit.planning.sessions import choose_transport, session_specs, with_cores_for_drivers
from rowsplit.runtime.calibrate import microbenchmarks, profiler
from rowsplit_partition.cost import Link
from weight_files import refusal


@pytest.fixture
def model(model_8b):
    return model_8b


def sessions_of(rig_name, devices, **changes):
    found = [replace(d, **changes) if d.kind == "gpu" else d for d in read_rig(rig_name).devices]
    return session_specs(Options(devices).spec, Survey(tuple(found)))


@pytest.mark.parametrize(("free", "cap", "size"), [(7, None, 7 * GIB - MARGIN_BYTES), (7, "6G", 6 * GIB)])
def test_a_gpu_gives_what_is_free_less_a_margin_and_a_cap_has_none(model, free, cap, size):
    described = read_rig("3090")
    found = Survey(tuple(replace(d, free_bytes=free * GIB) for d in described.devices))
    offer = Offer(Options("gpu0", memory=cap), found)
    fit = explained(Search(model, offer, described.profile, CostModel(model.graph))).fit
    (use,) = fit.uses(fit.limits)
    assert fit.fits and fit.limits.context < 32768 and use.budget.size_bytes == size


def test_unified_memory_is_counted_once(model, rig):
    def report(unified, **options):
        name = rig(card(memory="4G", unified_memory=unified), {**CPU, "memory": "4G"})
        return dry_run(model, Options("gpu0+cpu0", "row", **options), name)

    assert report(False)["fits"] and "on RAM" in report(True)["refusal"]


def test_unified_bandwidth_is_counted_once(model, rig):
    def decode(unified):
        name = rig(card(bandwidth_gb_s=50, unified_memory=unified), CPU)
        return dry_run(model, Options("gpu0+cpu0", "tensor"), name)["predicted"]["decode"]

    alone = dry_run(model, Options("gpu0"), rig(card(bandwidth_gb_s=50)))["predicted"]["decode"]
    assert decode(True) < alone and decode(False) > 1.4 * alone


def test_a_gpu_with_a_watchdog_does_not_spin_for_a_cpu():
    def transport(devices, watchdog):
        return choose_transport(sessions_of("desktop", devices, watchdog=watchdog), "auto").name

    assert [transport("gpu0,cpu0", True), transport("gpu0,cpu0", False)] == ["staged", "arena"]
    assert transport("gpu0+gpu1", True) == "arena"


@pytest.mark.parametrize(
    ("devices", "cores", "kept"),
    [
        ("gpu0+cpu0", 16, [14]),
        ("cpu0,gpu0+gpu1", 16, [13]),
        ("gpu0/2,cpu0", 4, [3]),
        ("gpu0+gpu1+cpu0", 2, [1]),
        ("gpu0+cpu0", 1, [1]),
        ("gpu0,cpu0/2", 16, [7, 7]),
        ("gpu0,cpu0/2", 2, [1, 1]),
        ("cpu0/2", 16, [8, 8]),
    ],
)
def test_a_cpu_with_no_spare_threads_leaves_cores_to_the_drivers_of_gpus(devices, cores, kept):
    *gpus, cpu = read_rig("desktop").devices
    found = Survey((*gpus, replace(cpu, units=cores, features=(NO_SPARE_THREADS,))))
    sessions = with_cores_for_drivers(session_specs(Options(devices).spec, found))
    cpus = [session for session in sessions if session.device.kind == "cpu"]
    assert [session.device.units for session in cpus] == kept
    assert with_cores_for_drivers(sessions) == sessions
    if len(cpus) > 1:
        assert [core for session in cpus for core in session.cores] == list(range(sum(kept)))
        assert {session.host_cores for session in cpus} == {cores}


@pytest.mark.parametrize(("features", "kept"), [([NO_SPARE_THREADS], 14), ([], 16)])
def test_a_plan_leaves_those_cores_and_loses_no_bandwidth_by_it(model, rig, features, kept):
    described = read_rig(rig(card(), {**CPU, "features": ["clang", *features]}))
    offer = Offer(Options("cpu0,gpu0", "layer", ratio="1,4"), Survey(described.devices))
    fit = explained(Search(model, offer, described.profile, CostModel(model.graph))).fit
    assert fit.topology.sessions[0].device.units == kept
    assert fit.profile.speeds(fit.topology.groups)["cpu0"].bytes_per_second == 50e9


def test_the_largest_context_is_that_of_any_split_and_it_fits(model, rig):
    options, name = Options("gpu0+cpu0", "layer"), rig(card(memory="6G"), {**CPU, "memory": "8G"})
    report = dry_run(model, options, name)
    held, largest = report["largest_context_of_split"], report["largest_context"]
    assert held < 32768 < largest < 131072
    fits = [dry_run(model, replace(options, context=c), name)["fits"] for c in (largest, largest * 11 // 10)]
    assert fits == [True, False]
    text = "\n".join(report_lines({"model": "m", **report}))
    assert f"this plan holds up to {held:,}, and {largest:,} fit with another" in text


def test_a_long_default_context_is_taken_only_where_it_costs_under_a_tenth(model, rig):
    def report(second_gb_s):
        link = {"between": "gpu[0-1]", "latency_us": 200, "bandwidth_gb_s": 10}
        cards = card(memory="7G"), card("gpu1", memory="7G", bandwidth_gb_s=second_gb_s)
        return dry_run(model, Options(), rig(*cards, link=link))

    alike, slow = report(1000), report(50)
    assert (alike["context"], names(alike)) == (32768, ["gpu0", "gpu1"])
    assert (slow["context"], names(slow)) == (16384, ["gpu0"])
    assert any("over a tenth of the speed" in note for note in slow["notes"])


def test_a_prediction_at_depth_reads_the_kv_cache(model):
    near, deep = (dry_run(model, Options("gpu0"), "h100-pcie", depth=depth) for depth in (0, 40000))
    assert deep["per_token"]["read_bytes"] - near["per_token"]["read_bytes"] == 40000 * 32 * 8 * 128 * 4
    assert deep["context"] > 40000 and deep["predicted"]["prefill"] < near["predicted"]["prefill"] / 2
    assert "--depth is 4096" in refusal(lambda: dry_run(model, Options(context=4096), "3090", depth=4096))


def test_slices_of_a_cpu_that_take_turns_each_have_all_the_bandwidth(model, rig):
    whole, in_turn = (
        dry_run(model, Options(devices, "layer"), rig(CPU))["predicted"]["decode"]
        for devices in ("cpu0", "cpu0/2")
    )
    assert in_turn == pytest.approx(whole, rel=0.1)


def test_a_sliver_costs_a_cpu_a_whole_tile_on_one_core(model, rig):
    def seconds(cores):
        name = rig(card(bandwidth_gb_s=1e6), {**CPU, "units": cores, "kernel_us": 0.01})
        return 1 / dry_run(model, Options("gpu0+cpu0", "row", "99,1"), name)["predicted"]["decode"]

    # The same bandwidth over more cores, of which a hundredth of a matrix leaves most idle.
    assert seconds(64) > 1.5 * seconds(2)


def test_auto_gives_up_some_decode_for_much_prefill(model, rig):
    link = {"between": "gpu[0-1]", "latency_us": 3, "bandwidth_gb_s": 0.7}
    name = rig(card("gpu[0-1]"), link=link)
    auto, tensor = (dry_run(model, Options(split=split), name) for split in ("auto", "tensor"))
    assert auto["split"] != "tensor" and auto["predicted"]["decode"] < tensor["predicted"]["decode"]
    assert auto["predicted"]["prefill"] > 5 * tensor["predicted"]["prefill"]


@pytest.mark.parametrize(("count", "measurements"), [(3, 3), (6, 6)])
def test_each_link_is_measured_so_that_a_riser_shows(model, count, measurements, tmp_path, monkeypatch):
    def measure_link(ends, *_):
        measured.append(ends)
        return Link(1e-5, 2e8) if ends[0].name == "gpu0" else Link(2e-6, 2e11)

    monkeypatch.setenv("ROWSPLIT_CACHE", str(tmp_path))
    monkeypatch.setattr(profiler, "measure_link", measure_link)
    measured, offer = [], Offer(Options(f"gpu[0-{count - 1}]"), Survey(read_rig(f"{count}x3090").devices))
    taken = profiler.Profiler(offer.sessions, offer.options, "Q4_K")
    assert taken.measure_links([offer.sessions]) and len(measured) == measurements
    assert taken.profile().link([offer.sessions[0], offer.sessions[2]]).bytes_per_second == 2e8
    if count == 3:
        choice = Search(model, offer, taken.profile(), CostModel(model.graph)).choose()
        assert choice.fit.topology.spec == "gpu1+gpu2"


def test_a_cpu_that_leaves_cores_to_a_driver_is_measured_once_and_whole(tmp_path, monkeypatch):
    def measure_devices(devices, *_):
        measured.extend([session.device.units for session in slices] for slices in devices)
        return [typical_profile(slices[0].device) for slices in devices]

    monkeypatch.setenv("ROWSPLIT_CACHE", str(tmp_path))
    monkeypatch.setattr(profiler, "measure_devices", measure_devices)
    gpu, _, cpu = read_rig("desktop").devices
    found = Survey((gpu, replace(cpu, features=(NO_SPARE_THREADS,))))
    measured, offer = [], Offer(Options("gpu0+cpu0"), found)
    taken = profiler.Profiler(offer.sessions, offer.options, "Q4_K")
    assert taken.measure_devices(with_cores_for_drivers(offer.sessions))
    assert not taken.measure_devices(offer.sessions) and measured == [[128], [16]]


def test_a_probe_keeps_within_a_cap():
    reserve = 640 << 20
    assert microbenchmarks.spare_bytes(sessions_of("h100-pcie", "gpu0"), {"gpu0": GIB}) == GIB - reserve
    slices = sessions_of("h100-pcie", "gpu0/2")
    assert microbenchmarks.spare_bytes(slices, {"gpu0.1": GIB}) == 2 * (GIB - reserve)
    assert [microbenchmarks.can_measure(slices, {"gpu0": n * GIB}) for n in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    "text",
    ["2x3090,ram=128G,link=pcie4x8", "2 x RTX 3090 + 128 GB + PCIe 4.0 x8", "3090,3090,128gb RAM,pcie4x8"],
)
def test_a_list_of_cards_is_a_rig(text):
    described = read_rig(text)
    sizes = [
        (device.name, device.memory_bytes // GIB, device.host_bytes // GIB) for device in described.devices
    ]
    assert sizes == [("gpu0", 24, 126), ("gpu1", 24, 126), ("cpu0", 126, 126)], "the system keeps 2G"
    profile = described.profile.devices["gpu1"]
    assert profile.source == "estimate" and profile.host_link_bytes_per_second == pytest.approx(12.4e9)


def test_every_card_is_a_rig_and_a_box_has_one_memory():
    rigs = {name: read_rig(name).devices for name in known_cards()}
    assert [name for name, (gpu, _) in rigs.items() if gpu.unified_memory] == ["gb10", "spark", "strixhalo"]
    assert [device.memory_bytes // GIB for device in read_rig("Strix-Halo,96G").devices] == [94, 94]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2x3095", "'2x3095', which is no file or card"),
        ("3090,ram=128", "'ram=128'"),
        ("64G", "has 0 cards"),
        ("17x3090", "has 17 cards"),
        ("2x4090,nvlink", "RTX 4090 has no NVLink"),
        ("2xgb10", "a whole machine"),
    ],
)
def test_a_mistake_in_a_list_of_cards_is_named(text, cause):
    assert cause in refusal(read_rig, text)
