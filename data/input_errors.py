"""The error that readers raise for a file or folder the user can fix."""


class InputError(ValueError):
    """Name the file, the cause and the fix. The engine shows the message alone, because of `exit_code`."""

    exit_code = 2
