"""Sweeps that are too long for the tests. Each ends with an error if it finds a fault."""
