"""Simulators of the hardware at its interfaces: GRBL on a serial port, and LabVIEW on TCP."""
