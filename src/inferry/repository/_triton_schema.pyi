"""The build writes this module, with scripts/triton_schema.py."""

LICENSE: str
FILES: list[bytes]  # serialized `FileDescriptorProto`s, each after those that it imports
