"""The typed config of the ``mupcheck`` command, and its presets."""
