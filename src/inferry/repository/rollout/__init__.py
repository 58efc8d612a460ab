"""Sharing a model's requests between its versions: weights, labels and a shadow."""
