"""Processes and sockets, and which of them are a server's."""
