"""Site data: containers, readers, splits and batches."""
