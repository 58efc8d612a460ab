"""`make soak`: a real server under mixed load and mishaps, then at ten times its capacity."""
