"""Measuring one model while it trains."""
