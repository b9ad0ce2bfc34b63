"""What a node stores: run records, results, activity and locks."""
