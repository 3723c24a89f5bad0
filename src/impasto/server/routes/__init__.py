"""One module for each group of routes, and their description."""
