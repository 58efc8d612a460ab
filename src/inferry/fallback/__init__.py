"""The slow path: transformers runs what the engine lacks, in a worker process."""
