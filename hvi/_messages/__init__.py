"""Fitting site effects by messages: Gaussian summaries of each site's likelihood."""
