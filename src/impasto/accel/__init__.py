"""Speed-ups and savings of memory, applied to model instances that we loaded."""
