"""Figures and the HTML report, drawn from stored results. Nothing here imports torch."""

from .compare import plot_comparison
from .coordinates import plot_coordinates
from .heatmap import plot_exponents
from .mup_plot import plot_coord_data
from .reports import render_page, write_comparison, write_files

__all__ = [
    "plot_comparison",
    "plot_coord_data",
    "plot_coordinates",
    "plot_exponents",
    "render_page",
    "write_comparison",
    "write_files",
]
