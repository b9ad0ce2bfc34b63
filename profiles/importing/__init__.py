"""Readers of launch files. Each finds command lines and their environments, and none executes anything."""
