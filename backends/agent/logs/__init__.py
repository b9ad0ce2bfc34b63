"""Reading, copying and capping servers' logs."""
