"""Takes requests, shares them out among replicas, and settles each exactly once."""
