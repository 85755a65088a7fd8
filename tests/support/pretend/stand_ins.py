"""CPU code for the CUDA kernels that the CPU lacks, or runs differently. Only their results take the card's
memory, so the attention here costs what a fused kernel does.
"""

import math
from functools import partial

import torch
from torch import Tensor

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)


def attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """`scaled_dot_product_attention` on the card. It picks the fused kernel wherever CUDA has one."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -math.inf)
    if attn_mask is not None and attn_mask.dtype not in (query.dtype, torch.float32):
        raise RuntimeError("Expected attn_mask dtype to be bool or float or to match query dtype")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    is_fused = query.ndim == 4 and query.shape[:2] == key.shape[:2] and query.dtype != torch.float64
    if not is_fused:
        unfused = aten._scaled_dot_product_attention_math
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    fused = aten._scaled_dot_product_efficient_attention
    return fused(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _attention_weights(query, key, bias, is_causal, scale, dropout_p, seed):
    """The softmax, its logsumexp, and the factors that dropout puts on it."""
    scores = query.float() @ key.float().mT * scale
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    kept = 1.0
    if dropout_p:
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
        kept = (draws >= dropout_p) / (1 - dropout_p)
    return aten._safe_softmax(scores, -1), scores.logsumexp(-1), kept


def _tokens_first(heads, like):
    """(batch, heads, tokens, width), laid out as the fused kernels write it."""
    return heads.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attention(query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    seed = torch.randint(2**62, ()) if dropout_p else torch.tensor(0)
    weights, logsumexp, kept = _attention_weights(query, key, bias, is_causal, scale, dropout_p, seed)
    return _tokens_first((weights * kept) @ value.float(), query), logsumexp, seed, torch.tensor(0)


def _attention_backward(
    grad,
    query,
    key,
    value,
    bias,
    out,
    logsumexp,
    seed,
    offset,
    dropout_p,
    wanted,
    is_causal=False,
    *,
    scale=None,
):
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, _, kept = _attention_weights(query, key, bias, is_causal, scale, dropout_p, seed)
    of_weights = grad.float() @ value.float().mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    return (
        _tokens_first(of_scores @ key.float() * scale, query),
        _tokens_first(of_scores.mT @ query.float() * scale, key),
        _tokens_first((weights * kept).mT @ grad.float(), value),
        of_scores.to(bias.dtype) if wanted[3] else None,
    )


def _rms_norm(x, shape, weight, eps):
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    rstd = (x.float().square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    normed, of_normed = x * rstd, grad.float() * (1 if weight is None else weight)
    along = (of_normed * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    return (
        ((of_normed - normed * along) * rstd).to(x.dtype) if wanted[0] else None,
        (grad * normed).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None,
    )


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, out, dim, input_dtype):
    return op(grad, out, dim, grad.dtype).to(input_dtype)


def _contiguous(op, *args):
    return op(*(x.contiguous() if isinstance(x, Tensor) else x for x in args))


def _in_float32(op, *args, **kwargs):
    """Half-precision products add up in float32, as on a card. Most CPUs are also far faster at that."""
    dtypes = {x.dtype for x in args if isinstance(x, Tensor)}
    if len(dtypes) > 1:
        raise RuntimeError(f"{op}: expected operands of one dtype, but got {sorted(map(str, dtypes))}")
    if (dtype := dtypes.pop()) not in HALF:
        return op(*args, **kwargs)
    result = op(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs)
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(None if x is None else x.to(dtype) for x in result)


def _through(adapter, *packets):
    return {packet.default: partial(adapter, packet.default) for packet in packets}


KERNELS = {
    aten._scaled_dot_product_efficient_attention.default: _attention,
    aten._scaled_dot_product_efficient_attention_backward.default: _attention_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    **_through(_softmax, aten._softmax, aten._log_softmax),
    **_through(_softmax_backward, aten._softmax_backward_data, aten._log_softmax_backward_data),
    **_through(_contiguous, aten.native_group_norm, aten.native_group_norm_backward),
    **_through(_in_float32, aten.mm, aten.addmm, aten.bmm, aten.baddbmm),
    **_through(_in_float32, aten.convolution, aten.convolution_backward),
}
