"""One process for one device: it loads its shard, and runs the commands that it is sent."""
