"""The maximum frame shape. This module imports nothing, so that opening a dataset stays fast."""

MAX_USERS, MAX_ANTENNAS, MAX_SUBCARRIERS = 12, 128, 1200
