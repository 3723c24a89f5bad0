"""Writes a diffusers transformer's weights as the model's authors, and ComfyUI, store them."""

from collections import defaultdict

import torch

from impasto.weights.original_layouts import origins


def to_original(architecture, state_dict):
    """`architecture` is the name of the diffusers class. The keys get no prefix."""
    shapes = {key: tuple(tensor.shape) for key, tensor in state_dict.items()}
    scalars, runs = {}, defaultdict(dict)
    for key, origin in origins(architecture, shapes).items():
        if not origin.rows:
            scalars[origin.key] = state_dict[key]
            continue
        for rows, run in zip(origin.rows, state_dict[key].split([len(rows) for rows in origin.rows]), strict=True):
            runs[origin.key][rows.start] = run
    return scalars | {key: torch.cat([parts[start] for start in sorted(parts)]) for key, parts in runs.items()}
