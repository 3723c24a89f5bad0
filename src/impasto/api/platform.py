"""The kind of device on this machine, which vLLM-Omni's scripts ask for to make a generator."""

from argparse import ArgumentParser


class Platform:
    @property
    def device_type(self) -> str:
        import torch  # only a caller who asks pays for this

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator else "cpu"

    def pre_register_and_update(self, parser: ArgumentParser | None = None) -> None:
        """There, a platform's plugin may add flags to a script. No platform here has any."""


current_omni_platform = Platform()


def detect_device_type() -> str:
    return current_omni_platform.device_type


def is_npu() -> bool:
    return detect_device_type() == "npu"
