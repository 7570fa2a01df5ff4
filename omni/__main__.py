"""`python -m omni` is the `omni` command."""

from omni.cli import main

main()
