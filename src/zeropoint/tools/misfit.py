"""An error that lies in the options and not in an input file."""

from zeropoint.errors import InvalidValueError


class MisfitError(InvalidValueError):
    """The options do not suit the model, so every other picture would fail in the same way."""
