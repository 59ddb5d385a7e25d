"""The mup package's interface on this package's recorder."""
