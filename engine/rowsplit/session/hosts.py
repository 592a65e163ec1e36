"""Finds the devices that the options could use, on this machine and on every host that they name."""

from rowsplit.drivers.discovery import Survey, survey
from rowsplit.options import Options
from rowsplit.spec import host_of, kind_of


def survey_for(options: Options) -> Survey:
    """A device of another host is named with its prefix, like `a:gpu0`."""
    names = [name for group in options.spec or [("cpu", "gpu")] for name in group]
    kinds = {kind_of(name) for name in names if not host_of(name)}
    return survey(options.driver, cpus="cpu" in kinds, gpus="gpu" in kinds)
