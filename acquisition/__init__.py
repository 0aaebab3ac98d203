"""Describe a testbed, scan it, and store labelled channels."""

__version__ = "0.1.0"
