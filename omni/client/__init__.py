"""Clients of the ZMQ protocol. Nothing here imports torch."""
