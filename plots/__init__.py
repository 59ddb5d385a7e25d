"""Figures and the HTML report, drawn from stored results. Nothing here imports torch."""

from .compare import plot_comparison
from .coordinates import plot_coordinates
from .curvature import plot_curvature
from .edits import plot_edits
from .errors import plot_errors
from .findings import plot_finding
from .forecast import plot_back_tests, plot_forecast, plot_forecast_curve
from .heatmap import plot_exponents
from .mup_plot import plot_coord_data
from .reports import render_page, write_comparison, write_files
from .search import plot_search
from .sweep import plot_sweep
from .training_curves import plot_training

__all__ = [
    "plot_back_tests",
    "plot_comparison",
    "plot_coord_data",
    "plot_coordinates",
    "plot_curvature",
    "plot_edits",
    "plot_errors",
    "plot_exponents",
    "plot_finding",
    "plot_forecast",
    "plot_forecast_curve",
    "plot_search",
    "plot_sweep",
    "plot_training",
    "render_page",
    "write_comparison",
    "write_files",
]
