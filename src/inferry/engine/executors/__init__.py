"""What runs a recorded graph."""
