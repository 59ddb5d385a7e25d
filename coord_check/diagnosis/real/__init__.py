"""The statistical method: from the curves of the real models to residuals."""
