"""Results, finished runs and tables on disk, for checks and sweeps alike. No torch is imported."""

from .csv_files import Cells, Schema, column_names, read_cells, read_csv, write_table
from .fingerprints import fingerprint, imported_sources
from .finished_runs import FinishedRuns, require_same, unfinished_checks
from .folders import claim, kind_of, locked, staged
from .json_files import FORMAT_VERSION, read_document, to_float, to_json_value, write_document
from .recordings import RECORDING, read_table
from .results import Result

__all__ = [
    "FORMAT_VERSION",
    "RECORDING",
    "Cells",
    "FinishedRuns",
    "Result",
    "Schema",
    "claim",
    "column_names",
    "fingerprint",
    "imported_sources",
    "kind_of",
    "locked",
    "read_cells",
    "read_csv",
    "read_document",
    "read_table",
    "require_same",
    "staged",
    "to_float",
    "to_json_value",
    "unfinished_checks",
    "write_document",
    "write_table",
]
