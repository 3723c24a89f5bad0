"""The Python API, with vLLM-Omni's names."""
