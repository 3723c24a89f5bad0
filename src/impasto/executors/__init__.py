"""Ways to run a group of workers."""
