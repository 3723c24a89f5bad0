"""Reads weights straight into their final form: fused, sliced, cast and on the device."""
