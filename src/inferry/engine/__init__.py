"""Runs transformers: token ids in, token ids out."""
