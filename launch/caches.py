"""Where a script's libraries keep what they download and compile."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

# A compiler that is killed may leave a lock for which the user's next run would wait for ever.
_PRIVATE = (
    "CUDA_CACHE_PATH",
    "MPLCONFIGDIR",
    "NUMBA_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
)


def redirect(folder: Path) -> tuple[dict[str, str], list[str]]:
    """Set up caches in the folder. Returns their variables, and the real ones that stay in use.

    Those are the download caches of Hugging Face and torch, which rename a file once it is whole.
    """
    general = _setting("XDG_CACHE_HOME", Path.home() / ".cache")
    variables = {name: folder / name.lower() for name in (*_PRIVATE, "XDG_CACHE_HOME")}
    for path in variables.values():
        path.mkdir(parents=True, exist_ok=True)
    for entry in general.glob("*"):  # What is there can be read, and new entries are ours.
        with suppress(FileExistsError):
            (variables["XDG_CACHE_HOME"] / entry.name).symlink_to(entry)
    real = []
    for name, cache in _downloads(general).items():
        if not os.path.isdir(cache):
            variables[name] = folder / name.lower()
        elif not any(place.is_relative_to(cache) for place in (Path.cwd(), Path.home().resolve())):
            real.append(str(cache))
    return {name: str(path) for name, path in variables.items()}, real


def _downloads(general: Path) -> dict[str, Path]:
    home = _setting("HF_HOME", general / "huggingface")
    defaults = {
        "HF_HUB_CACHE": _setting("HUGGINGFACE_HUB_CACHE", home / "hub"),
        "HF_DATASETS_CACHE": home / "datasets",
        "HF_MODULES_CACHE": home / "modules",
        "HF_XET_CACHE": home / "xet",
    }
    caches = {name: _setting(name, default) for name, default in defaults.items()}
    return caches | {"TORCH_HOME": (_setting("TORCH_HOME", general / "torch") / "hub").resolve()}


def _setting(name: str, default: Path) -> Path:
    return Path(os.environ.get(name) or default).expanduser().resolve()
