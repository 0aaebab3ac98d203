"""The base class of all driver errors."""


class HardwareError(Exception):
    """A device is absent, unresponsive or faulty. The message names it, the cause and a remedy."""
