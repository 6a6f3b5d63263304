"""What can be said against a fit: one class for each finding, shared by `solve` and `check`."""
