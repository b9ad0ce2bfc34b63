"""Runs on the node, with the standard library of Python 3.8 alone."""
