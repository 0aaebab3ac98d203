"""The entry point of `torchrun -m positioning train`."""

from positioning.cli import main

main()
