"""The real dispatcher and the real keeper of stored jobs, in a simulated world. A seed replays a history exactly."""
