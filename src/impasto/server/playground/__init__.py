"""The page at `/`, for trying a model in a browser."""
