"""What stands in for vLLM's compiled operations and for the core of attention. None of it sees a weight's codes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus

FP8_MAX = 448.0


def round_fp8(x: Tensor, codes: Tensor, scales: Tensor, group: int, powers_of_two: bool) -> None:
    groups = x.float().unflatten(-1, (-1, group))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_MAX
    if powers_of_two:
        steps = steps.log2().ceil().exp2()
    codes.copy_((groups / steps).clamp(-FP8_MAX, FP8_MAX).flatten(-2))
    scales.copy_(steps.squeeze(-1))


def round_in_groups(x: Tensor, codes: Tensor, scales: Tensor, group: int, *_: Any) -> None:
    """As on an H100 that has DeepGEMM, where these scales are powers of two."""
    round_fp8(x, codes, scales, group, powers_of_two=True)


def round_by_token(codes: Tensor, x: Tensor, scales: Tensor, _: Any = None) -> None:
    round_fp8(x, codes, scales, x.shape[-1], powers_of_two=False)


def through_fp8_by_token(x: Tensor) -> Tensor:
    """What Humming does to the inputs of MXFP4 layers."""
    codes = torch.empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(*x.shape[:-1], 1)
    round_by_token(codes, x, scales)
    return (codes.float() * scales).to(x.dtype)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return silu(gate) * up


def clamped_swiglu(x: Tensor) -> Tensor:
    gate = x[..., ::2].float().clamp(max=7)
    up = x[..., 1::2].float().clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def route(weights: Tensor, ids: Tensor, _: Tensor, logits: Tensor, renormalize: bool, *__: Any) -> None:
    best = logits.float().softmax(-1).topk(ids.shape[-1])
    weights.copy_(best.values / (best.values.sum(-1, keepdim=True) if renormalize else 1))
    ids.copy_(best.indices)


def deal(ids: Tensor, _: int, tile: int, rows: Tensor, owners: Tensor, used: Tensor, *__: Any) -> None:
    """Sort the (token, choice) pairs by expert, and pad each expert's run to whole tiles."""
    rows.fill_(ids.numel())
    owners.fill_(-1)
    start = 0
    for expert in ids.unique():
        mine = (ids.flatten() == expert).nonzero().flatten()
        tiles = -(-len(mine) // tile)
        rows[start * tile :][: len(mine)] = mine
        owners[start : start + tiles] = expert
        start += tiles
    used.fill_(start * tile)


COMPILED = {
    "per_token_group_fp8_quant": round_in_groups,
    "dynamic_per_token_scaled_fp8_quant": round_by_token,
    "silu_and_mul_per_block_quant": lambda codes, x, scales, group, *_: round_in_groups(
        swiglu(x), codes, scales, group
    ),
    "silu_and_mul": lambda out, x: out.copy_(swiglu(x)),
    "swigluoai_and_mul": lambda out, x: out.copy_(clamped_swiglu(x)),
    "topk_softmax": route,
    "moe_align_block_size": deal,
    "moe_sum": lambda x, out, *_: out.copy_(x.float().sum(1)),
}


def attend(impl: Any, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    """Causal attention over one whole sequence, on [tokens, heads, width]."""
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * impl.scale
    if cap := getattr(impl, "logits_soft_cap", None):
        scores = cap * torch.tanh(scores / cap)
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores.masked_fill_((age < 0) | (age >= (window or len(q))), -torch.inf)
    if (sinks := getattr(impl, "sinks", None)) is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v).to(q.dtype)


def plain_attention(self: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    q = q.reshape(len(q), self.num_heads, -1)
    k, v = (t.reshape(len(q), self.num_kv_heads, -1) for t in (k, v))
    return attend(self.impl, q, k, v, self.sliding_window).flatten(1)


def latent_attention(self: Any, q: Tensor, latent: Tensor, k_rope: Tensor, **_: Any) -> Tensor:
    """As in decoding: through the two matrices that vLLM decodes from kv_b_proj after loading."""
    q_plain, q_rope = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
    q = torch.cat([torch.einsum("qhd,hdl->qhl", q_plain, self.W_UK_T), q_rope], -1)
    mixed = attend(self.impl, q, torch.cat([latent[:, None], k_rope], -1), latent[:, None])
    return torch.einsum("qhl,hld->qhd", mixed, self.W_UV).flatten(1)


def delta_rule(self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    """Qwen3-Next's linear attention, a token at a time, from an empty state."""
    taps = self.conv1d.weight.float()
    x = conv1d(mixed_qkv.float().T, taps, padding=taps.shape[-1] - 1, groups=len(taps))
    q, k, v = silu(x.T[: len(mixed_qkv)]).split([self.key_dim, self.key_dim, self.value_dim], -1)
    q, k = (t.unflatten(-1, (self.num_k_heads, -1)) for t in (q, k))
    q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    q, k = (t.repeat_interleave(self.num_v_heads // self.num_k_heads, 1) for t in (q, k))
    decay = (-self.A_log.float().exp() * softplus(a.float() + self.dt_bias)).exp()
    state = torch.zeros(self.num_v_heads, self.head_k_dim, self.head_v_dim)
    for t, value in enumerate(v.unflatten(-1, (self.num_v_heads, -1))):
        state *= decay[t, :, None, None]
        change = (value - torch.einsum("hk,hkv->hv", k[t], state)) * b[t, :, None].float().sigmoid()
        state += k[t, :, :, None] * change[:, None]
        core_attn_out[t] = torch.einsum("hk,hkv->hv", q[t], state) / self.head_k_dim**0.5
