"""Results, finished runs and tables on disk, for checks and sweeps alike. No torch is imported."""
