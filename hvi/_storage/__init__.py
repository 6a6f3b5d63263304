"""The save format."""
