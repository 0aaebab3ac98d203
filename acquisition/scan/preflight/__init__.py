"""The checks and measurements between homing and the first sample of a scan."""
