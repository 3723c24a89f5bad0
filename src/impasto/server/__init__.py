"""The HTTP face: OpenAI's routes, with vLLM-Omni's fields."""
