"""For launchers that take a module: ``torchrun -m mupcheck.cli run gpt engine.name=ddp``."""

from .app import main

main()
