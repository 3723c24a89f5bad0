"""Pixels to files. This runs in the front process, so it never holds a device."""
