"""The process model's own error: learned from a fit's residuals, and drawn in predictions."""
