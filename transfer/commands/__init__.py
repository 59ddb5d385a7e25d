"""Sweeps and searches whose runs are launches of the user's own script."""
