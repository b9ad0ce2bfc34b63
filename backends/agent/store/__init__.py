"""What a node stores: run records, results, activity, locks, holds and presence."""
