"""Guessing the next few tokens, so that one step can check them all."""
