"""Diagnostics, plots and export."""
