"""Loading a server, ours or another, and timing its answers."""
