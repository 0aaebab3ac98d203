"""Shared utilities: array types, files, locks, CSV, units and the command line."""
