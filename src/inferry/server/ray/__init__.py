"""Running on Ray Serve. Only `replica` and `driver` import Ray."""
