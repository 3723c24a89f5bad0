import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule

from impasto.parallel.hsdp import load_sharded


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.head = nn.Linear(4, 4)

    def forward(self, tokens):
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("older_torch", [False, True])
def test_steps_leave_no_record_for_a_backward_pass(mesh, older_torch, monkeypatch):
    if older_torch:
        monkeypatch.delattr(FSDPModule, "reset_iter_state", raising=False)
    network, tokens = Network().requires_grad_(False), torch.ones(2, 4)
    expected = network(tokens)
    load_sharded(network, lambda unit: None, mesh)
    with torch.no_grad():
        for _ in range(5):
            assert torch.equal(network(tokens), expected)
    assert network._get_fsdp_state()._comm_ctx.post_forward_order == []
