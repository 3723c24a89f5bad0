"""A load client for any server with vLLM-Omni's routes."""
