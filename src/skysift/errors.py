"""The errors that skysift raises on purpose. Each message names the cause and the way out."""

import contextlib
import errno
from collections.abc import Iterator


class SkysiftError(Exception):
    """Base of every error that the command line prints without a traceback."""


class InputError(SkysiftError, ValueError):
    """The data cannot be used as it is."""


class OptionError(InputError):
    """An option has a value that it cannot take."""


class NotFoundError(InputError, FileNotFoundError):
    """A path leads nowhere."""


class DamageError(SkysiftError, OSError):
    """Stored data is missing or differs from what was written."""


class OutputError(SkysiftError, OSError):
    """The output cannot be written, or must not be replaced."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _disk_full(place: object) -> str:
    return f"The disk that holds {place} is full. Free some space and run the same command again."


@contextlib.contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Name the place if its disk fills up. The system's own error names no file once it is open."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise OutputError(_disk_full(place)) from error
        raise


def explained(error: Exception) -> str:
    """Any error as a message for users."""
    if isinstance(error, SkysiftError):
        return str(error)
    if isinstance(error, OSError):
        if is_disk_full(error) and error.filename:
            return _disk_full(error.filename)
        cause = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        return f"{cause.rstrip('.')}."
    if isinstance(error, MemoryError):
        return f"Out of memory. {error} Use fewer threads (DASK_NUM_WORKERS) or smaller chunks."
    return f"{type(error).__name__}: {error}. This is a fault in skysift; SKYSIFT_DEBUG=1 shows where."


def install_command(extra: str) -> str:
    """It names the extra's packages, so that it works however skysift was installed."""
    from importlib.metadata import requires

    lines = (line.partition(";") for line in requires("skysift") or ())
    return "pip install " + " ".join(f"'{name.strip()}'" for name, _, when in lines if extra in when)
