"""The errors and warnings that any layer may give a user."""

import logging
from contextvars import ContextVar
from functools import lru_cache

# Set by the engine while it reads or infers on one input.
input_warnings: ContextVar[list[str] | None] = ContextVar("input_warnings", default=None)


class UserError(Exception):
    """A mistake the user can fix: shown as one message, without a traceback. Name the file or key, and the fix.

    Code that must not import the engine gets the same treatment by giving its exception an `exit_code`.
    """

    exit_code = 2


class RunFailed(Exception):
    """The run cannot go on (a full disk, too many non-finite updates). Raised on every rank."""

    exit_code = 1


def warn(text: str) -> None:
    """Say that a result may be wrong, and why: an input that the model was not made for, a file that is cut short.

    In inference the text goes on the line of the input at hand, and into the summary. Elsewhere it is logged, once.
    """
    if (warnings := input_warnings.get()) is None:
        _log_once(text)
    else:
        warnings.append(text)


@lru_cache(maxsize=1024)
def _log_once(text: str) -> None:
    logging.getLogger("stepkeel").warning(text)
