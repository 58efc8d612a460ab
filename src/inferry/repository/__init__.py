"""Triton's model repositories: configs, versions, schedulers, loading and unloading."""
