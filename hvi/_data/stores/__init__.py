"""Sites on disk."""
