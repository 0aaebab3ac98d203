import os

# Three test processes and their simulators share the cores, so more threads only add contention.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first, to balance the load across the worker processes."""
    items.sort(key=lambda item: item.path.stem not in ("test_docs", "test_scan", "test_faults"))
