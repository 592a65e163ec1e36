"""The harness's cases, and the harness itself: it must catch what is planted."""

import json
import os
from dataclasses import replace
from importlib.resources import files

import pytest

from rowsplit.cli import test_ops as command
from rowsplit.harness import trial
from rowsplit.harness.cases import all_cases, variants
from rowsplit.harness.check import check_buckets, check_cases
from rowsplit.ops.registry import OPS
from rowsplit.options import Options
from rowsplit.quant.formats import FORMATS
from rowsplit.quant.tables import GRID_WORDS
from rowsplit.runtime.launch.host_survey import find_devices
from rowsplit_partition.chunks import Range
from rowsplit_partition.planner import make_plan, with_transfers
from sampling import SAMPLE

CASES = [case for case in all_cases() if not case.large]
SEED = int(os.environ.get("ROWSPLIT_TEST_SEED", "0"))


@pytest.fixture(scope="module")
def device(target):
    found = find_devices(Options(target.device, driver=target.driver))
    return {device.name: device for device in found.devices}[target.device]


def failures(device, variant, cases, session_counts):
    offered = {variant: variants(device)[variant]}
    verdicts = list(check_cases(device, offered, cases, SEED, Options().kernel_folder, session_counts))
    assert len(verdicts) >= len(cases) > 0
    failed = [verdict for verdict in verdicts if verdict.failure]
    return "\n".join(f"{v.op} {v.type} {v.case} at {v.ratio}: {v.failure}" for v in failed)


def test_every_op_and_type_has_a_case():
    assert {case.op for case in CASES} == set(OPS)
    for op in ("matmul", "embed"):
        assert {case.type_name for case in CASES if case.op == op} == set(FORMATS)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("part", [0, *(pytest.param(n, marks=pytest.mark.portability) for n in range(1, 7))])
def test_every_case_on_the_best_variant_whole_and_split(device, part):
    # Many cases in one test, since the workers of each session count are started once.
    cases = CASES[(SAMPLE + part) % 7 :: 7]
    report = failures(device, next(iter(variants(device))), cases, lambda index: [2 + index % 4])
    assert not report, report


@pytest.mark.parametrize("place", [1, 2, 3, 4, 5])
def test_a_sample_on_a_lesser_variant(device, place):
    names = list(variants(device))
    if place >= len(names):
        pytest.skip(f"{device.name} has {len(names)} variants")
    # Matmul and attention have the most kernels of their own for each variant.
    pools = [[case for case in CASES if case.op == op] for op in ("matmul", "attention")]
    pools.append([case for case in CASES if case.op not in ("matmul", "attention")])
    sample = [pool[(SAMPLE + 2 + 2 * place) % len(pool)] for pool in pools]
    report = failures(device, names[place], sample, lambda _: ())
    assert not report, report


@pytest.mark.portability
def test_every_grid_on_the_best_variant_that_gathers(device):
    variant = next(name for name in variants(device) if name != "avx512vbmi")
    cases = [case for case in CASES if case.op == "matmul" and FORMATS[case.type_name].table in GRID_WORDS]
    report = failures(device, variant, cases, lambda _: ())
    assert not report, report


@pytest.mark.portability
def test_a_deterministic_case_of_each_op_gives_the_same_bits_in_every_bucket(device):
    # Float weights have arithmetic of their own.
    cases = list({(case.op, case.type_name == "F16"): case for case in CASES}.values())
    best = dict(list(variants(device).items())[:1])
    verdicts = list(check_buckets(device, best, cases, SEED, Options().kernel_folder))
    assert {(v.op, v.failure) for v in verdicts} == {(op, None) for op in OPS}


@pytest.fixture
def run_command(target, device, rowsplit):
    """Runs `rowsplit test-ops` on the best variant. Gives status and output."""

    def run_command(*arguments):
        shared = [
            "--devices",
            target.device,
            "--driver",
            target.driver,
            "--variant",
            next(iter(variants(device))),
        ]
        return rowsplit("test-ops", *shared, *arguments)[:2]

    return run_command


@pytest.fixture
def two_sessions(monkeypatch):
    monkeypatch.setattr(command, "check_cases", lambda *given: check_cases(*given, lambda _: [2]))


def test_json_names_every_trial(run_command):
    status, output = run_command("--op", "add", "--seed", "7", "--json")
    report = json.loads(output)
    assert (status, report["version"], report["seed"], report["failures"]) == (0, 1, 7, 0)
    assert {len(result["ratio"]) for result in report["results"]} == {1, 2, 3, 4, 5}
    assert all(
        result["op"] == "add" and result["error"] <= result["tolerance"] for result in report["results"]
    )


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("+ sum : sum", "+ sum * 1.0001f : sum", "is over"),
        ("at < end", "at < end - 1", "never written"),
        ("at < end", "at <= end", "wrote outside"),
    ],
)
def test_a_planted_wrong_kernel_is_caught(run_command, monkeypatch, tmp_path, right, wrong, message):
    source, planted, op = (files("rowsplit") / "ops/add/add.cl").read_text(), tmp_path / "add.cl", OPS["add"]
    # Padding is poison, so a kernel that passes it on unchanged would leave no trace.
    source = source.replace("out[row * out_pitch + at] =", "out[row * out_pitch + at] = at == end ? 0.0f :")
    assert right in source
    planted.write_text(source.replace(right, wrong))

    def launches(site, tasks):
        return [
            replace(one, kernel=replace(one.kernel, files=(str(planted),)))
            for one in op.launches(site, tasks)
        ]

    monkeypatch.setitem(OPS, "add", replace(op, launches=launches))
    monkeypatch.setattr(command, "check_cases", lambda *given: check_cases(*given, lambda _: ()))
    status, output = run_command("--op", "add")
    assert status == 1 and message in output and "0 passed" in output


def test_an_op_whose_bits_follow_the_bucket_is_named(run_command, monkeypatch, tmp_path):
    source, planted, op = (files("rowsplit") / "ops/add/add.cl").read_text(), tmp_path / "add.cl", OPS["add"]
    planted.write_text(source.replace("+ sum : sum", "+ sum * 1.0000002f : sum"))

    def launches(ctx, tasks):
        (one,) = op.launches(ctx, tasks)
        return [one if ctx.rows == 1 else replace(one, kernel=replace(one.kernel, files=(str(planted),)))]

    monkeypatch.setitem(OPS, "add", replace(op, launches=launches))
    status, output = run_command("--op", "add", "--deterministic")
    assert status == 1 and "add" in output and "its bits change in a bucket of" in output


@pytest.mark.usefixtures("two_sessions")
def test_a_planted_wrong_cut_is_caught(run_command, monkeypatch):
    def with_a_gap(task):
        shares = {
            rank: Range(part.start + 32, part.stop) if part.start else part
            for rank, part in task.ranges.items()
        }
        return replace(task, ranges={rank: part for rank, part in shares.items() if part.start < part.stop})

    def plan_wrongly(graph, request):
        plan = make_plan(graph, request)
        return replace(plan, steps=with_transfers(graph, request, map(with_a_gap, plan.tasks), plan.lead))

    monkeypatch.setattr(trial, "make_plan", plan_wrongly)
    status, output = run_command("--op", "add", "--json")
    failed = [result for result in json.loads(output)["results"] if result["failure"]]
    assert status == 1 and {len(result["ratio"]) for result in failed} == {2}


def test_perf_mode_gives_rates(run_command):
    status, output = run_command("--op", "add", "--mode", "perf", "--json")
    results = json.loads(output)["results"]
    assert status == 0 and [result["rows"] for result in results] == [1, 512]
    for result in results:
        moved = result["bytes_per_second"] * result["seconds"]
        assert moved == pytest.approx(result["rows"] * (2 + 2) * 4096 * 4)  # Two inputs and two outputs.


def test_support_mode_has_a_kernel_for_every_op(run_command, target):
    status, output = run_command("--mode", "support", "--json")
    results = json.loads(output)["results"]
    assert status == 0 and {result["op"] for result in results} == set(OPS)
    assert [result for result in results if not result["kernels"][target.device]] == []


@pytest.mark.parametrize(("former", "op"), [("pick", "gather_rows"), ("excerpt", "slice_columns")])
def test_an_op_answers_to_its_former_name(run_command, former, op):
    status, output = run_command("--mode", "support", "--op", former, "--json")
    assert status == 0 and [result["op"] for result in json.loads(output)["results"]] == [op]


def test_support_mode_lists_the_variant_that_is_named(run_command, device):
    last = list(variants(device))[-1]
    status, output = run_command("--mode", "support", "--op", "glu", "--variant", last)
    assert status == 0 and f"{device.name} ({last})" in output
