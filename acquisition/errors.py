"""Exceptions for invalid input, and for failures of the rig as a whole."""

from drivers.errors import HardwareError


class InputError(Exception):
    """A file or an option is invalid. The message names it, the cause and a remedy."""


class RigError(HardwareError):
    """The rig's behaviour contradicts its testbed file. A retry helps only after a false alarm."""


class UnrecoverableError(HardwareError):
    """The scan cannot continue without an operator's intervention."""


class FlyScanUnsupportedError(InputError):
    """The rig does not support fly scans, and requires a step scan."""
