"""Batching across processes and machines, through a Redis stream with one consumer group."""
