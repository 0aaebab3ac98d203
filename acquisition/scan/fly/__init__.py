"""Fly scans: the tables sweep each grid line without stopping, timed by the CSI itself."""
