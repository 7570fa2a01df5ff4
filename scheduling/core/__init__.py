"""Which requests run in each step, and how many rows each gets."""
