"""Site data: the container, its layout, splits and batches."""
