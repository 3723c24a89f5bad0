"""What the model families are built from: the stages' base classes, the loader, shared blocks, sampling and VAEs."""
