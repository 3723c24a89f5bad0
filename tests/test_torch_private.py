"""Each use of PyTorch's private API does what its function says, and no other module has one."""

import ast
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from impasto import torch_private

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


# The compiler


class CountingBackend:
    """A backend for torch.compile that counts its graphs, and runs them as they are."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, example_inputs):
        self.graphs += 1
        return graph


@pytest.fixture
def backend():
    limit = torch._dynamo.config.recompile_limit
    yield CountingBackend()
    torch._dynamo.config.recompile_limit = limit


def test_set_recompile_limit_bounds_the_graphs_of_a_function(backend):
    torch_private.set_recompile_limit(2)
    double = torch.compile(lambda x: x * 2, backend=backend, fullgraph=True, dynamic=False)
    double(torch.ones(2))
    double(torch.ones(3))
    with pytest.raises(torch_private.compile_errors()):
        double(torch.ones(4))
    assert backend.graphs == 2


def test_mark_dynamic_gives_one_graph_for_every_length(backend):
    double = torch.compile(lambda x: x * 2, backend=backend, fullgraph=True, dynamic=False)
    for length in (2, 3, 7):
        tokens = torch.ones(length, 4)
        torch_private.mark_dynamic(tokens, 0)
        assert_close(double(tokens), tokens * 2)
    assert backend.graphs == 1


def test_keep_sizes_apart_gives_one_graph_whether_or_not_two_sizes_are_equal(backend):
    with torch.fx.experimental._config.patch(use_duck_shape=True):
        torch_private.keep_sizes_apart()
        double = torch.compile(lambda x: x * 2, backend=backend, fullgraph=True, dynamic=True)
        for shape in ((3, 3), (3, 5)):
            double(torch.ones(shape))
    assert backend.graphs == 1


def test_compile_errors_cover_a_graph_break_and_a_failing_backend(backend):
    def breaks_the_graph(x):
        torch._dynamo.graph_break()
        return x * 2

    def failing_backend(graph, example_inputs):
        raise OSError("no C++ compiler")

    with pytest.raises(torch_private.compile_errors()):
        torch.compile(breaks_the_graph, backend=backend, fullgraph=True)(torch.ones(2))
    with pytest.raises(torch_private.compile_errors()):
        torch.compile(lambda x: x * 2, backend=failing_backend, fullgraph=True)(torch.ones(2))


# The CPU


def test_cpu_has_amx_agrees_with_torchs_list_of_capabilities():
    assert torch_private.cpu_has_amx() is torch.cpu.get_capabilities().get("amx_tile", False)


def test_cpu_has_avx512_bf16_agrees_with_torchs_list_of_capabilities():
    assert torch_private.cpu_has_avx512_bf16() is torch.cpu.get_capabilities().get("avx512_bf16", False)


@needs_onednn
@pytest.mark.parametrize("has_bias", [False, True])
def test_onednn_linear_is_a_linear(has_bias):
    layer = nn.Linear(8, 6, bias=has_bias).requires_grad_(False)
    features = torch.randn(5, 8)
    assert_close(torch_private.onednn_linear(features, layer.weight, layer.bias), layer(features))
    activated = torch_private.onednn_linear_gelu(features, layer.weight, layer.bias)
    assert_close(activated, F.gelu(layer(features), approximate="tanh"))


@needs_onednn
def test_onednn_packed_keeps_a_weights_shape_and_products():
    weight = torch.randn(6, 8)
    features = torch.randn(5, 8)
    packed = torch_private.onednn_packed(weight)
    assert packed.is_mkldnn
    assert packed.shape == weight.shape
    assert_close(torch_private.onednn_linear(features, packed, None), F.linear(features, weight))


# Attention

HEADS = 2
QUERIES = 5
KEYS = 7


def attention_inputs(**placement):
    return [torch.randn(1, HEADS, tokens, 64, **placement) for tokens in (QUERIES, KEYS, KEYS)]


def test_cpu_flash_attention_gives_the_output_and_the_log_sum_exp():
    query, key, value = attention_inputs()
    scores = query @ key.mT / query.shape[-1] ** 0.5
    output, lse = torch_private.cpu_flash_attention(query, key, value)
    assert_close(output, scores.softmax(-1) @ value)
    assert_close(lse, scores.logsumexp(-1))


class SchemaRecorder(TorchDispatchMode):
    """Keeps the schema of the last attention operator that was called."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in func.name():
            self.schema = func._schema
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "kernel", [torch_private.cudnn_attention, torch_private.flash_attention, torch_private.efficient_attention]
)
def test_a_gpu_kernel_returns_the_output_and_then_a_log_sum_exp_for_each_query(kernel):
    with FakeTensorMode(), SchemaRecorder() as recorder:
        query, key, value = attention_inputs(device="cuda", dtype=torch.bfloat16)
        output, lse = kernel(query, key, value)
    assert [result.name.replace("_", "") for result in recorder.schema.returns[:2]] == ["output", "logsumexp"]
    assert (output.shape, output.dtype) == (query.shape, query.dtype)
    assert (lse.shape[:2], lse.dtype) == ((1, HEADS), torch.float32)
    assert lse.shape[2] >= QUERIES
    assert lse.shape[3:] in ((), (1,))


# Modules and tensors


def test_parameter_table_holds_a_modules_own_parameters():
    layer = nn.Linear(2, 2)
    layer.child = nn.Linear(2, 2)
    table = torch_private.parameter_table(layer)
    assert list(table) == ["weight", "bias"]
    layer.weight = nn.Parameter(torch.ones(2, 2))
    assert table["weight"] is layer.weight


def test_set_parameter_table_is_asked_at_every_read():
    class Doubling(dict):
        def __getitem__(self, name):
            return super().__getitem__(name) * 2

    layer = nn.Linear(2, 2)
    features = torch.randn(3, 2)
    expected = layer(features) * 2
    torch_private.set_parameter_table(layer, Doubling(layer.named_parameters()))
    assert_close(layer(features), expected)


@pytest.fixture
def mesh(monkeypatch):
    """A world of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_inner_tensors_are_what_holds_a_wrappers_data(mesh):
    shard = torch.ones(4)
    (inner,) = torch_private.inner_tensors(DTensor.from_local(shard, mesh, [Shard(0)]))
    assert inner.data_ptr() == shard.data_ptr()
    assert torch_private.inner_tensors(shard) is None


# Distributed


def broadcast_in_standalone_group(store_path):
    """Joins a group in which the world's ranks are reversed, and returns what its first member sends."""
    rank = 1 - dist.get_rank()
    store = dist.FileStore(store_path, 2)
    group = torch_private.standalone_process_group("reversed", "gloo", store, rank, 2, timedelta(seconds=60))
    value = torch.tensor([dist.get_rank()])
    dist.broadcast(value, group=group, group_src=0)
    members = dist.get_process_group_ranks(group)
    dist.destroy_process_group(group)
    return value.item(), members


def test_standalone_process_group_has_ranks_of_its_own(world, tmp_path):
    assert world(2).run(broadcast_in_standalone_group, str(tmp_path / "store")) == [(1, [0, 1])] * 2


def test_clear_fsdp_forward_order_leaves_a_network_that_still_runs(mesh):
    network = fully_shard(nn.Linear(4, 4).requires_grad_(False), mesh=mesh, reshard_after_forward=True)
    tokens = torch.ones(2, 4)
    expected = network(tokens)
    order = network._get_fsdp_state()._comm_ctx.post_forward_order
    (parameter_group,) = order
    torch_private.clear_fsdp_forward_order(network)
    assert order == []
    assert parameter_group._post_forward_indices == []
    assert torch.equal(network(tokens), expected)


# The guard


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*|__tensor_\w+__", name) is not None


@cache
def private_members():
    """The private names on torch's objects, which code can reach without writing `torch`."""
    objects = (nn.Module(), torch.Tensor, DTensor, FSDPModule, dist.ProcessGroup)
    return {name for each in objects for name in dir(each) if is_private(name)}


def imported_paths(node):
    """What an import statement brings in: the dotted path for each name that it binds."""
    if isinstance(node, ast.ImportFrom):
        return [(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names]
    if isinstance(node, ast.Import):
        return [(alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names]
    return []


def attribute_access(node):
    """The owner and the name in `owner.name` or `getattr(owner, "name")`; None for any other node."""
    match node:
        case ast.Attribute(value=owner, attr=name):
            return ast.unparse(owner), name
        case ast.Call(func=ast.Name("getattr" | "hasattr" | "setattr"), args=[owner, ast.Constant(str(name)), *_]):
            return ast.unparse(owner), name
    return None


def private_torch_names(source):
    """The private names of torch that the source imports or reaches."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [(name, path) for node in nodes for name, path in imported_paths(node) if path.split(".")[0] == "torch"]
    from_torch = {name for name, _ in imports}
    found = [path for _, path in imports if any(map(is_private, path.split(".")))]
    for owner, name in filter(None, map(attribute_access, nodes)):
        is_under_torch = owner.split(".")[0] in from_torch and is_private(name)
        is_torchs_member = owner != "self" and name in private_members()
        if is_under_torch or is_torchs_member:
            found.append(f"{owner}.{name}")
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._subclasses import FakeTensorMode",
        "from torch.distributed.distributed_c10d import _world",
        "import torch; torch.ops.aten._flash_attention_forward(query)",
        "import torch.distributed as dist; dist.distributed_c10d._world",
        "import torch; getattr(torch, '_C')",
        "layer._parameters",
        "hasattr(weight, '__tensor_flatten__')",
    ],
)
def test_the_guard_finds_a_private_name(source):
    assert private_torch_names(source)


def test_no_other_module_uses_a_private_name_of_torch():
    own = Path(torch_private.__file__)
    others = [path for path in own.parent.rglob("*.py") if path != own]
    uses = [f"{path}: {name}" for path in others for name in private_torch_names(path.read_text())]
    assert uses == []


def test_every_function_has_a_test():
    tests = Path(__file__).read_text()
    functions = [name for name, _ in inspect.getmembers(torch_private, inspect.isfunction)]
    assert [name for name in functions if f"torch_private.{name}" not in tests] == []


# The profiler


def test_a_profile_records_a_thread_that_was_there_before_it():
    with ThreadPoolExecutor(1) as lane:
        ones = lane.submit(torch.ones, 2, 2).result()
        with torch.profiler.profile(experimental_config=torch_private.profile_all_threads()) as profile:
            lane.submit(torch.mm, ones, ones).result()
    assert "aten::mm" in [event.name for event in profile.events()]
