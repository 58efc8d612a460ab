"""TensorFlow Serving's gRPC services: Predict, GetModelMetadata and GetModelStatus."""
