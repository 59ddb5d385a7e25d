"""From a transformers config to the same architecture at any width and depth."""
