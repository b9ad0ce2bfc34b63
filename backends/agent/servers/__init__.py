"""The node's servers, and the state of each."""
