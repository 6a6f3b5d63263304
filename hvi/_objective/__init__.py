"""The loss and its gradient, in two stages."""
