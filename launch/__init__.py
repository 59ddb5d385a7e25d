"""Starting someone else's command safely. It imports no torch."""
