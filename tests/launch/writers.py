"""A script that changes files in its working folder in each way named, and hides the errors."""

import os
import shutil
import sqlite3
import subprocess
import sys
from os import remove
from pathlib import Path


def torch_save():
    import torch

    torch.save(torch.ones(2), "out/torch.pt")


def cpp():
    import torch

    torch._C.PyTorchFileWriter("out/cpp.pt").write_end_of_file()


def safetensors():
    import numpy as np
    from safetensors.numpy import save_file

    save_file({"ones": np.ones(2)}, "out/rust.safetensors")


def sqlite():
    sqlite3.connect("out/runs.db").execute("create table runs (loss)")


WRITERS = {
    "open": lambda: Path("out/config.json").write_text("new"),
    "link": lambda: Path("latest/linked.txt").write_text("new"),
    "create": lambda: Path("out/new.txt").write_text("new"),
    "remove": lambda: remove("out/old.pt"),
    "chmod": lambda: os.chmod("out/config.json", 0o600),
    "truncate": lambda: os.truncate("out/log.txt", 0),
    "replace": lambda: os.replace("out/log.txt", "out/log.bak"),
    "rmtree": lambda: shutil.rmtree("earlier"),
    "move": lambda: shutil.move("backup", "backup.old"),
    "sqlite": sqlite,
    "torch": torch_save,
    "cpp": cpp,
    "rust": safetensors,
    "rm": lambda: subprocess.run(["rm", "out/child.txt"], check=True),
    "shell": lambda: subprocess.run("echo new > out/shell.txt", shell=True, check=True),
    "isolated": lambda: subprocess.run(
        [sys.executable, "-I", "-c", "open('out/isolated.txt', 'w')"], check=True
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        try:
            WRITERS[name]()
            print("wrote", name)
        except Exception:
            pass
    sys.exit()
