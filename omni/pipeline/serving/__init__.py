"""What runs a pipeline: its own server, and a process for each stage."""
