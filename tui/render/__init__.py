"""Pure functions from state to lines of text, shared by the console and the command line."""
