"""Gathers single items into batches: the queue and its policy, and thread and process workers."""
