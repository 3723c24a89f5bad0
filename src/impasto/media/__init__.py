"""Reads and writes pictures, video and sound. This runs in the front process, so it never holds a device."""
