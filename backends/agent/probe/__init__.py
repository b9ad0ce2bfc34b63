"""The allreduce probe."""
