"""The trace of a forward pass: its operations, and where they apply parameters."""
