"""The exceptions that zeropoint raises."""


class Error(Exception):
    """Base of every error that zeropoint raises."""


class InvalidValueError(Error, ValueError):
    """An argument or attribute has a value that cannot be used."""


class InvalidTypeError(Error, TypeError):
    """An argument has the wrong Python type or element type."""


class ModelError(Error, ValueError):
    """A model file is unreadable, damaged or inconsistent."""


class UnsupportedError(Error):
    """A valid request that zeropoint cannot run. `reasons` holds one line per cause."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(*reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        if len(self.reasons) == 1:
            return self.reasons[0]
        return "\n  ".join((f"{len(self.reasons)} things are not supported:", *self.reasons))


class DeviceError(Error, RuntimeError):
    """A device or instruction set is missing, or has failed."""
