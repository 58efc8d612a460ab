"""gRPC, on the server's own event loop.

The messages are Triton's, and the transport is `transport/grpc.py`. grpcio's server needs
the GIL several times for each call: alone it reaches half of Triton's rate with no model behind it,
and beside HTTP it starves.
"""
