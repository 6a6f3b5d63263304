"""What hvi needs of JAX beyond its everyday API."""
