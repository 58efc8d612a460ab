"""The Python backend: a `TritonPythonModel` in supervised worker processes."""
