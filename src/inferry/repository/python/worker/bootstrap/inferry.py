"""Stands for the package in a Python that hasn't installed it.

With this folder on PYTHONPATH, a worker finds Inferry's modules, and none of the packages that lie
beside them, which are built for another Python. So a worker may import only what needs no more than
the standard library and numpy.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[4])]
