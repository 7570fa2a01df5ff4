"""The ZMQ protocol: its messages, and the server's end of a connection. docs/protocol.md describes the wire."""
