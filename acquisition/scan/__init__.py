"""The scan procedure. `runner` is its entry point and main loop."""

from acquisition.scan.runner import resume, scan

__all__ = ["resume", "scan"]
