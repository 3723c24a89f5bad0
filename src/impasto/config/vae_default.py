"""What a replica's VAE does where the user has not said."""

from impasto.config.engine import EngineConfig


def with_default_bands(config: EngineConfig) -> EngineConfig:
    """The settings with all of a replica's ranks sharing each VAE pass, unless the user has chosen another way.

    The VAE then takes turns with the denoiser, and loses its lane. That costs little: ranks step together, so a decode
    on one rank's lane slows them all, and for as long as the whole picture takes.
    """
    layout = config.parallel_config
    is_chosen = not layout.vae_is_default or config.vae_use_tiling or config.decoder_devices
    if layout.world_size == 1 or is_chosen:
        return config
    return config.model_copy(update=dict(parallel_config=layout.in_bands_by_default()))
