"""The kind of device on this machine, which vLLM-Omni's scripts ask for to make a generator."""


class Platform:
    @property
    def device_type(self) -> str:
        import torch  # only a caller who asks pays for this

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator else "cpu"


current_omni_platform = Platform()
