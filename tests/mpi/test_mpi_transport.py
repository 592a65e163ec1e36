"""`--transport mpi` on one host, where every exchange crosses MPI."""

from contextlib import closing

import pytest

from exchange_suite import Rig, TestEveryTransport  # noqa: F401


@pytest.fixture(scope="module")
def rig(target, tmp_path_factory):
    driver = "reference" if target.device == "cpu0" else target.driver
    options = {"devices": target.spec("@/3"), "driver": driver, "transport": "mpi"}
    with closing(Rig(tmp_path_factory.mktemp("rig"), **options)) as rig:
        yield rig
