"""The most that any request may ask for. An operator's limits lie at or below these."""

MAX_PROMPT_CHARACTERS = 32_000  # far more than any text encoder reads
MAX_STEPS = 1000
MAX_FRAMES = 1025
MAX_PICTURES = 10
MAX_OUTPUTS = 256
