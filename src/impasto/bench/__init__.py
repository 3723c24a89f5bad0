"""Measurements: a load client for vLLM-Omni's routes, sweeps over layouts, and the check against diffusers."""
