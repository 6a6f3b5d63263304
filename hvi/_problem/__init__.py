"""The hybrid problem: building it, checking it and changing it."""
