"""Start-up settings, from flags, stage files or keyword arguments."""
