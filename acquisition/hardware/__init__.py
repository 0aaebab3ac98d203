"""A connected rig: its XY-tables, validated frame capture and the frame buffer."""
