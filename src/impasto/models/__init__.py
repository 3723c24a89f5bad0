"""The model families. Each declares what is sharded; none runs a collective itself."""
