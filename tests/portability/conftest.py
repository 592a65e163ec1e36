import os
from pathlib import Path

import pytest

from rowsplit.drivers.discovery import survey

TOOLS = Path(os.environ.get("ROWSPLIT_TEST_TOOLS", "/var/cache/rowsplit-ci"))
RUNTIMES = {
    "pocl": (TOOLS / "pocl/lib/libpocl.so", "Portable Computing Language"),
    "intel": (TOOLS / "intel/lib/libintelocl.so", "Intel"),
    "oclgrind": (Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so"), "Oclgrind"),
}


@pytest.fixture
def need():
    def need(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; run .ci/install")

    return need


@pytest.fixture
def under(need, monkeypatch):
    """Makes one runtime the only one that the test's processes see, and gives its device."""

    def under(runtime, **variables):
        library, name = RUNTIMES[runtime]
        need(library.exists(), library)
        for variable, value in {"OCL_ICD_VENDORS": library, **variables}.items():
            monkeypatch.setenv(variable, str(value))
        found = survey("opencl", gpus=False)
        assert found.devices, found.problems
        assert found.devices[0].runtime.startswith(name) and " 3.0" not in found.devices[0].runtime
        return found.devices[0]

    return under
