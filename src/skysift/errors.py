"""The errors that skysift raises on purpose. Each message names the cause and the way out."""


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
