"""The simulated XY-tables: GRBL firmware, its serial line, and the mechanics that it drives."""
