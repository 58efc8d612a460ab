"""Assembles models and protocols; starts, drains and stops them."""
