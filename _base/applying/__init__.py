"""Applying factors, by name, to a plain model and its optimizer.

It serves a ``Parametrization``, a target's file, the fixes of a finding and a script's proxies.
"""
