"""Part of the build: writes a module that holds the descriptors of Triton's protobuf messages.

They are read out of tritonclient, which only the build needs. Installed beside Inferry, it would
add 50 MB of libraries that the server never calls, and hold protobuf and ml_dtypes back.
"""

import ast
import sys
from importlib.metadata import distribution
from pathlib import Path

CLIENT = distribution("tritonclient")
MODULES = ("model_config_pb2.py", "service_pb2.py")  # the second imports the first


def read(name: str) -> str:
    return next(file for file in CLIENT.files or () if file.name == name).read_text()


def descriptor(module: str) -> bytes:
    """Parsed rather than imported, which would need grpcio."""
    (call,) = (
        node
        for node in ast.walk(ast.parse(read(module)))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "AddSerializedFile"
    )
    return ast.literal_eval(call.args[0])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(
        f"# Generated from tritonclient {CLIENT.version}, whose licence applies.\n"
        f"LICENSE = {read('LICENSE.txt')!r}\n"
        f"FILES = {[descriptor(module) for module in MODULES]!r}\n"
    )
