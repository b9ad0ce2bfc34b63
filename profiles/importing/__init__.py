"""Readers of launch files. Each ends at a command line and its environment, and none executes anything."""
