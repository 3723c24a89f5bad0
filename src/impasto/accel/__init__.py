"""Exact speed-ups, applied to model instances that we loaded."""
