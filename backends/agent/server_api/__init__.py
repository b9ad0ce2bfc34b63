"""Requests to a server from its own node."""
