"""Engines: the ways in which a model can be trained while it is recorded."""
