"""TensorFlow Serving's messages, and its way of listing models."""
