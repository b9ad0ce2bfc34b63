"""Finds the owner of a running server.

Being inside a container or a unit is not being owned by it. The server must be what that is there to run.
"""
