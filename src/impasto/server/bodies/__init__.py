"""Reads a request's body, and the files in it."""
