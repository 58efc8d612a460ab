"""Object stores: S3, Google Cloud Storage and Azure's blobs. Models run from local copies."""
