"""Run the benchmarks, and print the tables of docs/performance.md.

python -m benchmarks [all | PART...]    Without a name, all but the long parts.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import campaigns, interfaces, scan, serving, soak, targets, training

MODULES = scan, campaigns, soak, training, serving, interfaces

if __name__ == "__main__":
    default_parts = {name: part for module in MODULES for name, part in module.PARTS.items()}
    parts = default_parts | {
        name: part for module in MODULES for name, part in module.LONG_PARTS.items()
    }
    selected = list(parts) if sys.argv[1:] == ["all"] else sys.argv[1:] or list(default_parts)
    if not set(selected) <= parts.keys():
        sys.exit(f"{__doc__}\nThe parts are: {', '.join(parts)}")
    for name in selected:
        print(f"\n| `{name}` | Measured | Target |\n|---|---|---|", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory))
    sys.exit(f"Missed: {'; '.join(targets.missed_targets)}" if targets.missed_targets else 0)
