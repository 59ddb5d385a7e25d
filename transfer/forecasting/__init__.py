"""Forecasts of a large run from small ones. Nothing here imports torch."""
