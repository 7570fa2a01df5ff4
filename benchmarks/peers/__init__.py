"""The servers that we are compared with."""
