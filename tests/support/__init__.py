"""What tests in several folders share: toy problems, checks, and the way to hvi's internals."""
