from executors import exact, torch_on_cpu, without_fallback

__all__ = ["exact", "torch_on_cpu", "without_fallback"]
