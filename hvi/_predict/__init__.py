"""Running a problem at chosen sites: predictions, summaries and simulations."""
