"""Follows a shell script as far as its text tells, without running any of it."""
