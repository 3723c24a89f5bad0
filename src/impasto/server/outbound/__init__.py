"""Takes what the outbox owes to its destinations: the webhooks and the output store."""
