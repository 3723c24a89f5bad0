"""The pipelines without a family that the tests run. The list informs users; no pipeline needs to be on it."""

from typing import NamedTuple


class TestedPipeline(NamedTuple):
    model: str
    maker: str
    pipeline: str


TESTED = (
    TestedPipeline("Stable Diffusion XL", "Stability AI", "StableDiffusionXLPipeline"),
    TestedPipeline("Stable Diffusion 1.5", "Runway", "StableDiffusionPipeline"),
    TestedPipeline("Chroma", "Lodestone", "ChromaPipeline"),
    TestedPipeline("PixArt-Sigma", "Huawei", "PixArtSigmaPipeline"),
    TestedPipeline("Sana", "NVIDIA", "SanaPipeline"),
    TestedPipeline("AuraFlow", "fal", "AuraFlowPipeline"),
    TestedPipeline("Lumina-Image 2.0", "Alpha-VLLM", "Lumina2Pipeline"),
    TestedPipeline("CogVideoX", "Zhipu AI", "CogVideoXPipeline"),
    TestedPipeline("ERNIE-Image", "Baidu", "ErnieImageModularPipeline"),
    TestedPipeline("LTX-Video", "Lightricks", "LTXModularPipeline"),
    TestedPipeline("Helios", "Peking University", "HeliosModularPipeline"),
    TestedPipeline("Stable Diffusion XL", "Stability AI", "StableDiffusionXLModularPipeline"),
    TestedPipeline("Wan 2.2", "Alibaba", "Wan22ModularPipeline"),
    TestedPipeline("LTX-2", "Lightricks", "LTX2ModularPipeline"),
)
