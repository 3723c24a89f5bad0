"""Named keys: who a request is from, and that customer's share of the server."""
