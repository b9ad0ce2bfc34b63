"""The launchers: one way each to start, follow and stop a server."""
