"""The vocabulary of a check's results: columns, quantities and records. No torch is imported."""
