"""What is installed on a node: programs, code and models."""
