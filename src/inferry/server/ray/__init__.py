"""Running on Ray Serve. Only `driver`, `proxy`, `replica` and `peers` import Ray."""
