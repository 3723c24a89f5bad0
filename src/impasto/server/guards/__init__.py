"""What stands between a socket and a route: the key, the bounds and the time-outs."""
