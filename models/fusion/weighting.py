"""Networks that weight the views of a point, after DeepChoice."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def _zeroed(layer: nn.Linear) -> nn.Linear:
    """As the last layer, it makes training start from equal weights: the mean of the views."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ViewMlp(nn.Module):
    """Sees a fixed number of views, in their stored order."""

    def __init__(self, token_size: int, views: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        sizes = [views * token_size, *hidden_sizes]
        hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, _zeroed(nn.Linear(sizes[-1], views)))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.layers(tokens.flatten(1))


class ViewAttention(nn.Module):
    """A pre-norm Transformer layer. Over thousands of sequences this short, plain products beat the fused kernels."""

    def __init__(self, width: int, heads: int, feed_forward: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, feed_forward), nn.ReLU(), nn.Linear(feed_forward, width)
        )

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        projected = self.query_key_value(self.norm(hidden)).unflatten(2, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))  # (N, heads, V, head width)
        affinity = query @ key.mT * query.shape[-1] ** -0.5 + torch.where(mask, 0, -torch.inf)[:, None, None]
        hidden = hidden + self.merge((affinity.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class ViewTransformer(nn.Module):
    """Has no positional encoding, so the views' order and number are free."""

    def __init__(self, token_size: int, width: int, layers: int, heads: int, feed_forward: int) -> None:
        super().__init__()
        self.embed = nn.Linear(token_size, width)
        self.layers = nn.ModuleList(ViewAttention(width, heads, feed_forward) for _ in range(layers))
        self.score = _zeroed(nn.Linear(width, 1, bias=False))  # the softmax would cancel a bias

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.score(hidden).squeeze(-1)


class ViewWeights(nn.Module):
    """Builds each view's token, and turns `scorer`'s (N, V) scores into log weights."""

    cue_mean: Tensor
    cue_std: Tensor

    def __init__(
        self, scorer: nn.Module, cue_mean: Tensor, cue_std: Tensor, use_scores: bool, use_argmax: bool
    ) -> None:
        super().__init__()
        self.scorer, self.use_scores, self.use_argmax = scorer, use_scores, use_argmax
        self.register_buffer("cue_mean", cue_mean)
        self.register_buffer("cue_std", cue_std)

    def forward(self, cues: Tensor, probs: Tensor, mask: Tensor) -> Tensor:
        """(N, V, F) cues, (N, V, C) probabilities and an (N, V) mask give (N, V) float32 log weights.

        Masked views get -inf, whatever they hold. A point with no view gets equal weights.
        """
        features = [(cues - self.cue_mean) / self.cue_std]
        if self.use_scores:
            features.append(probs)
        if self.use_argmax:
            features.append(probs.argmax(-1, keepdim=True) / max(probs.shape[-1] - 1, 1))
        tokens = torch.where(mask[..., None], torch.cat(features, -1), 0)
        attended = mask | ~mask.any(1, keepdim=True)  # a softmax over nothing would be NaN
        return self.scorer(tokens, attended).float().masked_fill(~attended, -torch.inf).log_softmax(1)
