"""A ready server's traffic and health, their history, and its alerts."""
