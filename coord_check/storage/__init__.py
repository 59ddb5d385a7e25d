"""A check's recorded data on disk. No torch is imported."""
