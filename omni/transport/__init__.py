"""The ZMQ protocol: its messages, and both ends of a connection. docs/protocol.md describes the wire."""
