"""What the engines' log readers share. It is sent to the node, so it uses Python 3.8's standard library alone."""
