"""The periodic audit, which verifies labels and calibrates the receiver phases."""
