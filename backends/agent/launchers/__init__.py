"""Starting and stopping servers, and the keeper that sees a change through."""
