"""What runs in a Python model's own process."""
