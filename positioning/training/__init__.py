"""Training a model. Only this package needs PyTorch and SciPy."""

import os

# PyTorch's idle threads spin for milliseconds. Beside a running scan, or another training, that
# makes every step many times slower. This is read when PyTorch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
