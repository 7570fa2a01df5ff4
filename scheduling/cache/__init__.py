"""What is kept of a prefix: its keys and values, its rows, and snapshots of a recurrent state."""
