"""Answers the operations for benchmarks, probes and their results."""
