"""What the engines' log readers share. It travels with the agent, so it uses Python 3.8's standard library alone."""
