"""gRPC. A relay process speaks the protocol, and hands its messages to the server unparsed.

grpcio needs the GIL several times for each call. In the server's own process, under load from
HTTP, it gets too few turns and starves.
"""
