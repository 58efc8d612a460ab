"""`config.pbtxt`: reading it, finding its faults, and filling its gaps."""
