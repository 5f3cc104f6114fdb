"""Parts of a transformer, made of one device's kernels: the module `cpu` or `cuda`."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

FEW_ROWS = 8
"""Up to here a product is bound by reading its weights. Beyond it, the vendor's library is better."""
ACTIVATIONS = {1: F.silu, 2: lambda x: F.gelu(x, approximate="tanh"), 3: F.gelu}


class Norm:
    """Some scale by their weight, and some by one more than it. Trying it on ones tells which."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.eps_name = "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
        with torch.no_grad():
            result = module.forward(module.weight.new_full((1, module.weight.numel()), 64))
            self.offset = float((result[0].flatten().float() - module.weight.float()).mean() > 0.5)

    def parts(self) -> tuple[Any, float, float]:
        weight, eps = self.module.weight, getattr(self.module, self.eps_name)
        return weight, torch.finfo(weight.dtype).eps if eps is None else eps, self.offset


NO_NORM = (None, 0.0, 0.0)


class FusedLinear:
    """Several linear layers on one input, in one launch. With `activation`: act(x @ w0.T) * (x @ w1.T).

    It holds the weights and no copies. Make it at the first call, when they are in their place.
    """

    def __init__(self, kernels: Any, weights: Any, biases: Any, norm: Norm | None = None, activation: int = 0) -> None:
        self.kernels, self.weights, self.biases, self.activation = kernels, weights, biases, activation
        self.norm = norm.parts() if norm else NO_NORM
        self.project = kernels.projector(weights, biases, *self.norm, activation)
        self.most = FEW_ROWS * weights[0].shape[1] * all(each.is_contiguous() for each in weights)

    @classmethod
    def of(cls, kernels: Any, *linears: Any, **how: Any) -> "FusedLinear":
        return cls(kernels, [each.weight for each in linears], [each.bias for each in linears], **how)

    def __call__(self, x: torch.Tensor, residual: Any = None, counter: Any = None) -> torch.Tensor:
        """`counter` is a tensor to add one to."""
        if 0 < x.numel() <= self.most:
            return self.project(x.contiguous(), None if residual is None else residual.contiguous(), counter)
        if counter is not None:
            counter.add_(1)
        x = x if self.norm[0] is None else self.kernels.rms_norm(x.contiguous(), None, *self.norm)[0]
        parts = [self.kernels.linear(x, weight, bias) for weight, bias in zip(self.weights, self.biases, strict=True)]
        if self.activation:
            parts = [ACTIVATIONS[self.activation](parts[0]).mul_(parts[1])]
        result = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return result if residual is None else result.add_(residual)


class Mlp:
    def __init__(self, kernels: Any, module: Any, norm: Norm | None = None) -> None:
        self.kernels, self.module, self.norm = kernels, module, norm
        own = next((getattr(module, x) for x in ("act_fn", "activation_fn", "act") if hasattr(module, x)), F.silu)
        points = torch.linspace(-4, 4, 33, device="cpu")
        self.activation = min(
            ACTIVATIONS, key=lambda kind: (ACTIVATIONS[kind](points) - own(points.clone())).abs().max()
        )

    @cached_property
    def linears(self) -> tuple[FusedLinear, FusedLinear]:
        linears, how = self.module._modules, {"norm": self.norm, "activation": self.activation}
        if (both := linears.get("gate_up_proj")) is not None:
            biases = [None, None] if both.bias is None else [*both.bias.chunk(2)]
            up = FusedLinear(self.kernels, [*both.weight.chunk(2)], biases, **how)
            return up, FusedLinear.of(self.kernels, linears["down_proj"])
        gate, up, down = map(
            linears.get, ("w1", "w3", "w2") if "w1" in linears else ("gate_proj", "up_proj", "down_proj")
        )
        return FusedLinear.of(self.kernels, gate, up, **how), FusedLinear.of(self.kernels, down)

    def __call__(self, x: torch.Tensor, residual: Any = None) -> torch.Tensor:
        up, down = self.linears
        return down(up(x), residual)


class Decoding:
    """Attention for one new token: projections, rotary, the write to the cache, and the output's projection."""

    def __init__(self, kernels: Any, module: Any, norm: Norm | None = None) -> None:
        self.kernels, self.module, self.norm = kernels, module, norm
        self.norms = [Norm(module.q_norm), Norm(module.k_norm)] if hasattr(module, "q_norm") else []

    @cached_property
    def parts(self) -> tuple[FusedLinear, tuple[Any, ...], FusedLinear]:
        module = self.module
        (q_weight, eps, offset), (k_weight, _, _) = [each.parts() for each in self.norms] or [NO_NORM, NO_NORM]
        into = FusedLinear.of(self.kernels, module.q_proj, module.k_proj, module.v_proj, norm=self.norm)
        return (
            into,
            (q_weight, k_weight, float(eps), offset, float(module.scaling)),
            FusedLinear.of(self.kernels, module.o_proj),
        )

    def cache_layer(self, x: torch.Tensor, kwargs: Any) -> Any:
        """None for a call that this does not cover."""
        cache, rotary = kwargs.get("past_key_values", kwargs.get("cache")), kwargs.get("position_embeddings")
        layers, index = getattr(cache, "layers", []), self.module.layer_idx
        if x.shape[1] != 1 or rotary is None or index >= len(layers) or rotary[0].shape[-1] != self.module.head_dim:
            return None
        layer, mask = layers[index], kwargs.get("attention_mask")
        if type(layer).__name__ not in ("DynamicLayer", "StaticLayer") or layer.keys is None or layer.keys.dim() != 4:
            return None
        is_static = type(layer).__name__ == "StaticLayer"
        if is_static and not torch.is_tensor(getattr(layer, "cumulative_length", None)):
            return None
        is_plain = (
            layer.keys.is_contiguous() and layer.values.is_contiguous() and layer.keys.shape == layer.values.shape
        )
        return layer if is_plain and (mask is None or (mask.dim() == 4 and mask.shape[1] == 1)) else None

    def __call__(self, x: torch.Tensor, layer: Any, kwargs: Any, residual: Any = None) -> torch.Tensor:
        (into, held, out), (cos, sin), mask = self.parts, kwargs["position_embeddings"], kwargs.get("attention_mask")
        position = layer.cumulative_length if type(layer).__name__ == "StaticLayer" else None
        rotary, mask = (cos.contiguous(), sin.contiguous()), None if mask is None else mask.contiguous()
        mixed, layer.keys, layer.values = self.kernels.attend(
            into(x), *rotary, layer.keys, layer.values, position, mask, *held
        )
        return out(mixed, residual, position)


class Block(torch.nn.Module):
    """A candidate for a recorded module. A subclass names the `kernels`."""

    kernels: Any

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module


class RmsNorm(Block):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.norm = Norm(module)

    def forward(self, hidden_states: torch.Tensor, residual: Any = None) -> Any:
        if residual is None:
            return self.kernels.rms_norm(hidden_states.contiguous(), None, *self.norm.parts())[0]
        return tuple(self.kernels.rms_norm(hidden_states.contiguous(), residual.contiguous(), *self.norm.parts()))


class Projection(Block):
    linear: FusedLinear | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self.linear = self.linear or FusedLinear.of(self.kernels, self.module)
        return self.linear(input)


class GatedMlp(Block):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.mlp = Mlp(self.kernels, module)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.mlp(x)


class Attention(Block):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.decoding = Decoding(self.kernels, module)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or (layer := self.decoding.cache_layer(hidden_states, kwargs)) is None:
            return self.module(hidden_states, *args, **kwargs)
        return self.decoding(hidden_states, layer, kwargs), None


class DecoderLayer(Block):
    """Five launches for a token: each norm goes into the projection after it, and each residual into the one before."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.input_norm = Norm(module.input_layernorm)
        self.decoding = Decoding(self.kernels, module.self_attn, self.input_norm)
        self.mlp = Mlp(self.kernels, module.mlp, Norm(module.post_attention_layernorm))

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args:
            return self.module(hidden_states, *args, **kwargs)
        x = hidden_states
        if (layer := self.decoding.cache_layer(x, kwargs)) is not None:
            x = self.decoding(x, layer, kwargs, x)
        else:
            normed = self.kernels.rms_norm(x.contiguous(), None, *self.input_norm.parts())[0]
            x = x + self.module.self_attn(hidden_states=normed, **{"attention_mask": None, **kwargs})[0]
        return self.mlp(x, x)
