"""Every kind of parallelism, written once. The group that work runs on is always an argument."""
