"""The layers that the video transformer and its text encoder share."""

from torch import Tensor, nn

from .basic import XavierLinear, attend
from .positions import rotate


class NormedAttention(nn.Module):
    """Attention with layer norm on queries and keys, which bounds its logits (Dehghani et al. 2023)."""

    def __init__(self, dim: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.to_q = XavierLinear(dim, dim, bias=False)
        self.to_k = XavierLinear(dim, dim, bias=False)
        self.to_v = XavierLinear(dim, dim, bias=False)
        self.q_norm = nn.LayerNorm(head_dim, bias=False)
        self.k_norm = nn.LayerNorm(head_dim, bias=False)
        self.to_out = XavierLinear(dim, dim)

    def forward(
        self, x: Tensor, context: Tensor, rotary: Tensor | None = None, key_mask: Tensor | None = None
    ) -> Tensor:
        heads = (-1, self.head_dim)
        q = self.q_norm(self.to_q(x).unflatten(-1, heads))
        k = self.k_norm(self.to_k(context).unflatten(-1, heads))
        v = self.to_v(context).unflatten(-1, heads)
        if rotary is not None:
            q, k = rotate(q, rotary), rotate(k, rotary)
        out: Tensor = self.to_out(attend(q, k, v, key_mask))
        return out


def mlp(in_dim: int, hidden_dim: int, out_dim: int) -> nn.Sequential:
    return nn.Sequential(XavierLinear(in_dim, hidden_dim), nn.GELU(), XavierLinear(hidden_dim, out_dim))
