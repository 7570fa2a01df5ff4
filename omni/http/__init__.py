"""The HTTP gateway: a process of its own, and an ordinary client of the ZMQ protocol."""
