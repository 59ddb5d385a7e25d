"""A gpt-neox config at small widths, as a checkout's own model or as a stand-in for it."""
