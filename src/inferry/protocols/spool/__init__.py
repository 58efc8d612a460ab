"""Requests as files, for front ends that can do nothing but read and write them."""
