"""What the keys do that work on every pane. Each acts on the server in view."""
