"""Device drivers for GRBL XY-tables and for the base station."""
