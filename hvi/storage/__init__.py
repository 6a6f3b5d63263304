"""Saving fits and problems to one versioned file, and loading them. See docs/file-format.md."""
