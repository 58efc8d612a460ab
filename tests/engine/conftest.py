from executors import exact, torch_on_cpu

__all__ = ["exact", "torch_on_cpu"]
