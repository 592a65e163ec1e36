"""Every weight type goes through the matmul kernels of AMD's and Intel's GPUs, which a CPU can run."""

from dataclasses import replace

import pytest

from rowsplit.harness.cases import all_cases, variants
from rowsplit.harness.check import check_cases
from rowsplit.ops.common.case import tokens
from rowsplit.options import Options
from rowsplit.quant.formats import FORMATS
from rowsplit.runtime.launch.host_survey import find_devices

pytestmark = pytest.mark.portability


@pytest.mark.rotated(2)
@pytest.mark.parametrize("half", [0, 1])
def test_every_type_on_the_portable_kernels(half):
    (device,) = (device for device in find_devices(Options("cpu0")).devices if device.name == "cpu0")
    # One token and several take different kernels.
    cases = [replace(case, steps=tokens(1, 3)) for case in all_cases() if case.name == "203 rows"]
    assert {case.type_name for case in cases} == set(FORMATS)
    offered = {"portable": variants(device)["portable"]}
    verdicts = list(check_cases(device, offered, cases[half::2], 0, Options().kernel_folder, lambda _: ()))
    assert verdicts and not [(verdict.type, verdict.failure) for verdict in verdicts if verdict.failure]
