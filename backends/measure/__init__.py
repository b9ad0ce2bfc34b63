"""Benchmarks, capacity searches, comparisons, tuning, checks of answers, and the allreduce probe."""
