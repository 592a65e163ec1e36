import importlib.util
import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _needs_mpi():
    if importlib.util.find_spec("mpi4py") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mpi4py is not installed")
