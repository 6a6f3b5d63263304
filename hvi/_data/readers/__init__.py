"""Reading tables and xarray datasets."""
