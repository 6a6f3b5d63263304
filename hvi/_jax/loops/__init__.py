"""Scans over many steps, laid out for their gradient and for the kind of processor."""
