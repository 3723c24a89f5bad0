"""The kernels behind the seam. On a CPU the GPU's libraries are stood in for, with their own signatures and layouts."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from impasto import torch_private
from impasto.accel.compiler import Compiler
from impasto.attention.choice import Needs, check, choose_kernel, generation_of, steer_libraries
from impasto.attention.kernel import Heads, Lengths
from impasto.attention.optional import FLASH_3_MODULES, Flash3, Sage, installed
from impasto.attention.pytorch import Cudnn, Efficient, Flash, Portable
from impasto.errors import ConfigError

CPU = torch.device("cpu")
HEADS = frozenset({Heads(1, 16, group=2)})


def formula(query, key, value):
    """Of (batch, heads, tokens, head size), with the log-sum-exp."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    scores = query.float() @ key.float().mT / query.shape[-1] ** 0.5
    return (scores.softmax(-1) @ value.float()).to(query.dtype), scores.logsumexp(-1)


def tokens_first(query, key, value):
    output, lse = formula(*(each.transpose(1, 2) for each in (query, key, value)))
    return output.transpose(1, 2), lse


def flash_attn_func(q, k, v, *, return_attn_probs):
    return tokens_first(q, k, v)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, return_attn_probs):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max_seqlen_q, max_seqlen_k) == (max(queries), max(keys))
    rows = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True)
    outputs, lses = zip(*(tokens_first(*row) for row in rows), strict=True)
    return torch.cat(outputs, 1)[0], torch.cat(lses, 2)[0]


def sage_1(q, k, v, tensor_layout, **ignored):
    k -= k.mean(1, keepdim=True)
    return tokens_first(q, k, v)[0]


def sage_2(q, k, v, tensor_layout, return_lse=False):
    output, lse = tokens_first(q, k, v)
    return (output, lse) if return_lse else output


PACKAGES = {
    "flash 3": (
        "fa3_fwd_interface",
        dict(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func),
    ),
    "sage 1": ("sageattention", dict(sageattn=sage_1)),
    "sage 2": ("sageattention", dict(sageattn=sage_2, sageattn_qk_int8_pv_fp16_triton=sage_2)),
}


def install(patch, package):
    name, functions = PACKAGES[package]
    module = ModuleType(name)
    vars(module).update(functions, __spec__=ModuleSpec(name, None))
    patch.setitem(sys.modules, name, module)


def pretend_gpu(patch):
    """Returns the shapes and strides that cuDNN is given, each of which would cost a plan."""
    plans = set()

    def cudnn(*tensors):
        plans.add(tuple((each.shape, each.stride()) for each in tensors))
        output, lse = formula(*tensors)
        return output, lse[..., None]

    def efficient(query, key, value):
        assert query.shape[1] == key.shape[1]
        output, lse = formula(query, key, value)
        return output, torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32))

    patch.setattr(torch_private, "cudnn_attention", cudnn)
    patch.setattr(torch_private, "flash_attention", formula)
    patch.setattr(torch_private, "efficient_attention", efficient)
    return plans


KERNELS = {
    "portable": Portable,
    "efficient": Efficient,
    "flash 2": Flash,
    "cudnn": lambda: Cudnn(Flash(), Compiler(enabled=False)),
    "flash 3": lambda: Flash3("fa3_fwd_interface", Flash()),
    "sage 1": lambda: Sage(Flash()),
    "sage 2": lambda: Sage(Flash()),
}
LENGTHS = st.sampled_from([0, 1, 30, 512, 513, 1024, 1100])


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=20)
@given(rows=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3), group=st.integers(1, 2), lse=st.booleans())
def test_every_kernel_gives_each_row_the_formula_and_leaves_its_inputs(name, rows, group, lse):
    torch.manual_seed(0)
    lengths = Lengths(*zip(*rows, strict=True), CPU)
    query = torch.randn(sum(lengths.queries), 2 * group, 8)
    keys_and_values = torch.randn(sum(lengths.keys), 2, 2, 8) + 1
    key, value = keys_and_values.clone().unbind(1)
    with pytest.MonkeyPatch.context() as patch:
        pretend_gpu(patch)
        if name in PACKAGES:
            install(patch, name)
        result = KERNELS[name]()(query, key, value, lengths, lse)
    assert torch.equal(key, keys_and_values[:, 0])
    expected = [tokens_first(*(each[None] for each in row)) for row in lengths.rows(query, key, value)]
    torch.testing.assert_close(result.output, torch.cat([output[0] for output, _ in expected]), atol=2e-5, rtol=0)
    if lse:
        torch.testing.assert_close(result.lse, torch.cat([own[0].T for _, own in expected]), atol=2e-5, rtol=0)


def test_prompts_of_every_length_cost_a_picture_two_plans(monkeypatch):
    plans = pretend_gpu(monkeypatch)
    kernel = KERNELS["cudnn"]()
    for prompt in [*range(0, 1024, 29), 511, 512, 1023]:
        counts = (512 + prompt, 512 + 7)
        kernel(*torch.randn(sum(counts), 1, 3, 8).unbind(2), Lengths(counts, counts, CPU))
    assert {query_shape[2] for (query_shape, _), *_ in plans} == {512, 1024}
    assert len(plans) == 2


def test_grouped_keys_reach_the_kernel_as_they_lie(monkeypatch):
    seen = []
    monkeypatch.setattr(
        torch_private, "efficient_attention", lambda *tensors: seen.extend(tensors) or formula(*tensors)
    )
    key = torch.randn(5, 2, 8)
    Efficient()(torch.randn(5, 6, 8), key, key, Lengths((5,), (5,), CPU))
    assert seen[1].data_ptr() == key.data_ptr()
    assert seen[1].stride(0) == 0


@pytest.mark.parametrize(
    ("backend", "has_family", "may_plan"),
    [("auto", True, False), ("CUDNN_ATTN", True, False), ("auto", False, False), ("CUDNN_ATTN", False, True)],
)
def test_library_code_reaches_cudnn_only_in_a_stock_pipeline_that_asks_for_it(backend, has_family, may_plan):
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):  # which restores the flags
        steer_libraries(backend, has_family)
        assert torch.backends.cuda.cudnn_sdp_enabled() == may_plan
        assert torch.backends.cuda.flash_sdp_enabled()


def chosen(backend, generation, dtype=torch.bfloat16, is_ring=False):
    compiler = Compiler(enabled=False)
    kernel = choose_kernel(backend, Needs(CPU, generation, dtype, HEADS, is_ring), compiler)
    return type(kernel), compiler.fallbacks.take()


@pytest.mark.parametrize(
    ("backend", "generation", "package", "kernel"),
    [
        ("auto", 0, None, Portable),
        ("auto", 7, None, Portable),
        ("auto", 8, "flash 3", Flash),
        ("auto", 9, None, Cudnn),
        ("auto", 9, "flash 3", Flash3),
        ("auto", 9, "sage 2", Cudnn),
        ("auto", 10, "flash 3", Cudnn),
        ("TORCH_SDPA", 9, "flash 3", Cudnn),
        ("CUDNN_ATTN", 8, None, Cudnn),
        ("FLASH_ATTN", 9, None, Flash),
        ("FLASH_ATTN", 9, "flash 3", Flash3),
        ("EFFICIENT_ATTN", 9, None, Efficient),
        ("SAGE_ATTN", 9, "sage 1", Sage),
    ],
)
def test_the_backend_and_the_card_decide(backend, generation, package, kernel, monkeypatch):
    pretend_gpu(monkeypatch)
    if package:
        install(monkeypatch, package)
    assert chosen(backend, generation) == (kernel, {})


def test_a_kernel_that_gives_a_wrong_result_is_passed_over_and_named(monkeypatch, caplog):
    pretend_gpu(monkeypatch)
    install(monkeypatch, "flash 3")
    sys.modules["fa3_fwd_interface"].flash_attn_func = lambda q, k, v, **_: tokens_first(q, v, k)
    assert chosen("auto", 9) == (Cudnn, {"attention_kernel": 1})
    assert "FlashAttention 3 cannot be used" in caplog.text


def test_a_backend_that_cannot_take_float32_says_so(caplog):
    assert chosen("FLASH_ATTN", 9, torch.float32) == (Portable, {"attention_kernel": 1})
    assert "FLASH_ATTN needs 16 bits" in caplog.text


@pytest.mark.parametrize(
    ("generation", "package", "is_ring", "reason"),
    [(0, "sage 2", False, "NVIDIA GPU"), (9, None, False, "sageattention package"), (9, "sage 1", True, "version 2")],
)
def test_sage_is_refused_where_it_cannot_run(generation, package, is_ring, reason, monkeypatch):
    pretend_gpu(monkeypatch)
    if package:
        install(monkeypatch, package)
    with pytest.raises(ConfigError, match=reason):
        chosen("SAGE_ATTN", generation, is_ring=is_ring)


@pytest.mark.gpu(1)
@pytest.mark.parametrize("heads", [Heads(1, 64), Heads(1, 128), Heads(1, 120, 3), Heads(1, 128, 4)], ids=str)
def test_the_real_kernels_give_the_formula(heads):
    cuda = torch.device("cuda", 0)
    generation = generation_of(cuda)
    kernels = [Portable(), Efficient()]
    if generation >= 8:
        kernels += [Flash(), Cudnn(Flash(), Compiler(enabled=True))]
    if generation == 9 and (module := installed(*FLASH_3_MODULES)):
        kernels.append(Flash3(module, Flash()))
    dtype = torch.bfloat16 if generation >= 8 else torch.float16
    for kernel in kernels:
        check(kernel, Needs(cuda, generation, dtype, frozenset({heads})))
