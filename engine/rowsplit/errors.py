"""The errors that users see. Each message is one sentence that names the cause and the remedy."""


class RowsplitError(Exception):
    """Anything that rowsplit reports on purpose."""


class InputError(RowsplitError):
    """A bad option, path, model or prompt. The command line exits with status 2."""


class DeviceError(RowsplitError):
    """A device, its driver or its worker failed. The command line exits with status 1."""

    def __init__(self, message: str, session: str | None = None) -> None:
        super().__init__(message)
        self.session = session
        """The session at fault, where one is known."""
