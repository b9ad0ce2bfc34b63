"""Using a ready server, and its history and alerts."""
