"""The error that readers raise for a file or folder the user can fix."""

from stepkeel_base.errors import UserError


class InputError(UserError, ValueError):
    """Name the file, the cause and the fix. The engine shows the message alone."""
