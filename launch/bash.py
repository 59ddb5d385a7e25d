"""Protecting a bash that a launcher starts out of our reach, as in ``srun bash job.sh``."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

# Its test for an inherited protection is that of `startup`, which the Python in between runs.
_STARTUP = r"""
_mupcheck_protect() {
    local pid=$$ boot stat word words=() IFS=' '
    [ "${_MUPCHECK_BASH-}" != $$ ] && [ -r /proc/$$/stat ] || return 0
    read -r boot < /proc/sys/kernel/random/boot_id
    while [ "$pid" != 0 ] && [ -r "/proc/$pid/stat" ]; do
        read -r stat < "/proc/$pid/stat"
        set -- ${stat##*) }
        if [ -e "$_mupcheck_folder/guard-$boot-$pid-${20}" ]; then return 0; fi
        pid=$2
    done
    while IFS= read -r -d '' word; do words+=("$word"); done < /proc/$$/cmdline
    export _MUPCHECK_BASH=$$ PYTHONPATH="$_mupcheck_folder${PYTHONPATH:+:$PYTHONPATH}"
    exec "$_mupcheck_python" -c '
import os, signal, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])' "$BASH" "${words[@]:1}"
}
_mupcheck_protect
if [ -r "$_mupcheck_hidden" ]; then . "$_mupcheck_hidden"; fi
"""


def startup_file(folder: Path) -> str:
    """The text for ``BASH_ENV``. It starts an unprotected bash anew, by way of our Python."""
    values = {
        "folder": str(folder),
        "python": sys.executable,
        "hidden": os.path.expandvars(os.environ.get("BASH_ENV", "")),
    }
    lines = [f"_mupcheck_{name}={shlex.quote(value)}" for name, value in values.items()]
    return "\n".join(lines) + _STARTUP
