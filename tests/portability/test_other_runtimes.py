"""The harness away from the embedded PoCL. `rowsplit test-ops` runs every case; these are a sample.

It has a case of matmul, of attention, and of a third of the other ops.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from rowsplit import Engine
from rowsplit.device import Survey
from rowsplit.harness.cases import all_cases, variants
from rowsplit.harness.check import check_cases
from rowsplit.ops.registry import OPS
from rowsplit.options import Options
from rowsplit.runtime.calibrate import measured_plan
from sampling import SAMPLE
from tiny_model import write_model

pytestmark = [pytest.mark.portability, pytest.mark.timeout(900)]

SEED = int(os.environ.get("ROWSPLIT_TEST_SEED", "0"))
SPLIT_OPS = ("matmul", "attention")


def assert_sample_passes(device, variant):
    cases = [case for case in all_cases() if not case.large]
    ops = [*SPLIT_OPS, *[op for op in OPS if op not in SPLIT_OPS][SAMPLE % 3 :: 3]]
    pools = [[case for case in cases if case.op == op] for op in ops]
    pools += [[c for c in cases if c.op == "matmul" and c.type_name == name] for name in ("Q4_K", "Q6_K")]
    sample = [pool[SEED % len(pool)] for pool in pools]
    offered = {variant: variants(device)[variant]}

    def session_counts(index):
        return [2] if sample[index].op in SPLIT_OPS else []

    verdicts = list(check_cases(device, offered, sample, SEED, Options().kernel_folder, session_counts))
    assert len(verdicts) > len(sample)
    failures = [f"{v.op} {v.type} {v.case} at {v.ratio}: {v.failure}" for v in verdicts if v.failure]
    assert not failures, "\n".join(failures)


def test_a_newer_pocl(under):
    device = under("pocl")
    assert "x86_linux" in device.features, "it has fallen back to a launch for each kernel"
    assert_sample_passes(device, next(iter(variants(device))))


@pytest.mark.parametrize("variant", ["vector", "portable"])
def test_a_second_vendor(under, variant):
    assert_sample_passes(under("intel"), variant)


def test_lowered_limits(under):
    device = under("pocl", POCL_MAX_WORK_GROUP_SIZE=64, POCL_CPU_LOCAL_MEM_SIZE=32 << 10)
    assert (device.max_group_size, device.local_bytes) == (64, 32 << 10)
    assert_sample_passes(device, "portable")


def test_a_newer_pocl_does_not_fail_a_gpus_kernel_by_optimizing_it(under):
    device, cases = under("pocl"), [case for case in all_cases() if case.name == "2 heads on 1, of 96"]
    offered = {"portable": variants(device)["portable"]}
    (verdict,) = check_cases(device, offered, cases, SEED, Options().kernel_folder, lambda _: [])
    assert verdict.failure is None


def test_an_embedding_table_over_the_largest_allocation(monkeypatch, tmp_path):
    # The embedded PoCL then refuses any buffer over 256 MiB, and the table has 273.
    monkeypatch.setenv("POCL_MEMORY_LIMIT", "1")
    shape = {"layers": 1, "embed": 2048, "vocab": 35000, "tied": True, "type_name": "F32"}
    path = write_model(tmp_path / "wide.gguf", weights=False, **shape)
    with Engine(path, devices="cpu0", context=256) as engine:
        assert engine.sessions[0].weight_bytes > 256 << 20
        assert np.array_equal(engine.logits([1, 34999]), np.zeros((2, 35000)))


@pytest.mark.parametrize("runtime", ["pocl", "intel"])
def test_command_buffers_give_the_bits_of_plain_launches(under, monkeypatch, tiny_llama, runtime):
    # With x86_linux, a batch would be one launch, which is never recorded.
    device = under(runtime)
    plain = tuple(name for name in device.features if name not in ("x86_linux", "command_buffers"))

    def logits(features):
        found = Survey((replace(device, features=features),))
        monkeypatch.setattr(measured_plan, "find_devices", lambda _: found)
        with Engine(tiny_llama, devices="cpu0", context=256) as engine:
            return [engine.logits(list(range(5, 45)), batch=batch).tobytes() for batch in (40, 1)]

    assert logits((*plain, "command_buffers")) == logits(plain)


@pytest.mark.parametrize("runtime", ["pocl", "intel"])
def test_the_trial_of_command_buffers_passes(under, runtime):
    # It fails if the driver refuses the buffers, so the test above did not compare plain with plain.
    command = [sys.executable, "-m", "rowsplit.drivers.probe", "replay", *map(str, under(runtime).address)]
    seconds = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert set(seconds) == {"plain", "recorded"}
