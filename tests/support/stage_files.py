"""The two stage files of vLLM-Omni's guide to replicas, with its keys and values."""

_STAGE = """\
stages:
  - stage_id: 0
    stage_type: diffusion
    runtime:
      devices: "{devices}"
      num_replicas: 4
    engine_args:
      model: {model}
      parallel_config:
        world_size: {world_size}
"""
FOUR_SINGLES = _STAGE.format(devices="0,1,2,3", model="Qwen/Qwen-Image", world_size=1)
FOUR_PAIRS = _STAGE.format(devices="0,1,2,3,4,5,6,7", model="Wan-AI/Wan2.2-T2V-A14B-Diffusers", world_size=2)
