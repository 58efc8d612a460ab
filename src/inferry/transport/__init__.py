"""Connections, HTTP and gRPC: how requests arrive and leave. Nothing here knows of a model."""
