"""What an agent can be asked: one dataclass for each operation, whose fields are its arguments."""
