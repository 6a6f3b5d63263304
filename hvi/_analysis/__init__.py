"""Summaries, scores, checks, plots and export."""
