# The blocks. `rms_norm`, `projector`, `attend` and `linear` come from above, and `Model` from the problem.
from functools import cached_property

import torch
import torch.nn.functional as F

FEW_ROWS = 8
"""Up to here a product is bound by reading its weights. Beyond it, the vendor's library is better."""
ACTIVATIONS = {1: F.silu, 2: lambda x: F.gelu(x, approximate="tanh"), 3: F.gelu}


class Norm:
    """Some scale by their weight, and some by one more than it. Trying it on ones tells which."""

    def __init__(self, module):
        self.module = module
        self.eps_name = "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
        with torch.no_grad():
            result = module.forward(module.weight.new_full((1, module.weight.numel()), 64))
            self.offset = float((result[0].flatten().float() - module.weight.float()).mean() > 0.5)

    def parts(self):
        weight, eps = self.module.weight, getattr(self.module, self.eps_name)
        return weight, torch.finfo(weight.dtype).eps if eps is None else eps, self.offset


NO_NORM = (None, 0.0, 0.0)


class Products:
    """Side by side, or with an `activation` the first gating the second.

    It holds the weights and no copies. Make it at the first call, when they are in their place.
    """

    def __init__(self, weights, biases, norm=None, activation=0):
        self.weights, self.biases, self.activation = weights, biases, activation
        self.norm = norm.parts() if norm else NO_NORM
        self.project = projector(weights, biases, *self.norm, activation)
        self.most = FEW_ROWS * weights[0].shape[1] * all(each.is_contiguous() for each in weights)

    @classmethod
    def of(cls, *linears, **how):
        return cls([each.weight for each in linears], [each.bias for each in linears], **how)

    def __call__(self, x, residual=None, counter=None):
        """`counter` is a tensor to add one to."""
        if 0 < x.numel() <= self.most:
            return self.project(x.contiguous(), None if residual is None else residual.contiguous(), counter)
        if counter is not None:
            counter.add_(1)
        x = x if self.norm[0] is None else rms_norm(x.contiguous(), None, *self.norm)[0]
        parts = [linear(x, weight, bias) for weight, bias in zip(self.weights, self.biases, strict=True)]
        if self.activation:
            parts = [ACTIVATIONS[self.activation](parts[0]).mul_(parts[1])]
        result = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return result if residual is None else result.add_(residual)


class Mlp:
    def __init__(self, module, norm=None):
        self.module, self.norm = module, norm
        own = next((getattr(module, x) for x in ("act_fn", "activation_fn", "act") if hasattr(module, x)), F.silu)
        points = torch.linspace(-4, 4, 33, device="cpu")
        self.activation = min(
            ACTIVATIONS, key=lambda kind: (ACTIVATIONS[kind](points) - own(points.clone())).abs().max()
        )

    @cached_property
    def products(self):
        linears, how = self.module._modules, {"norm": self.norm, "activation": self.activation}
        if (both := linears.get("gate_up_proj")) is not None:
            up = Products([*both.weight.chunk(2)], [None, None] if both.bias is None else [*both.bias.chunk(2)], **how)
            return up, Products.of(linears["down_proj"])
        gate, up, down = map(
            linears.get, ("w1", "w3", "w2") if "w1" in linears else ("gate_proj", "up_proj", "down_proj")
        )
        return Products.of(gate, up, **how), Products.of(down)

    def __call__(self, x, residual=None):
        up, down = self.products
        return down(up(x), residual)


class Decoding:
    """Attention for one new token: projections, rotary, the write to the cache, and the output's projection."""

    def __init__(self, module, norm=None):
        self.module, self.norm = module, norm
        self.norms = [Norm(module.q_norm), Norm(module.k_norm)] if hasattr(module, "q_norm") else []

    @cached_property
    def parts(self):
        module = self.module
        (q_weight, eps, offset), (k_weight, _, _) = [each.parts() for each in self.norms] or [NO_NORM, NO_NORM]
        into = Products.of(module.q_proj, module.k_proj, module.v_proj, norm=self.norm)
        return into, (q_weight, k_weight, float(eps), offset, float(module.scaling)), Products.of(module.o_proj)

    def cache_layer(self, x, kwargs):
        """None for a call that this does not cover."""
        cache, rotary = kwargs.get("past_key_values", kwargs.get("cache")), kwargs.get("position_embeddings")
        layers, index = getattr(cache, "layers", ()), self.module.layer_idx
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

    def __call__(self, x, layer, kwargs, residual=None):
        (into, held, out), (cos, sin), mask = self.parts, kwargs["position_embeddings"], kwargs.get("attention_mask")
        position = layer.cumulative_length if type(layer).__name__ == "StaticLayer" else None
        rotary, mask = (cos.contiguous(), sin.contiguous()), None if mask is None else mask.contiguous()
        mixed, layer.keys, layer.values = attend(into(x), *rotary, layer.keys, layer.values, position, mask, *held)
        return out(mixed, residual, position)


class RmsNorm(Model):
    def __init__(self, module):
        super().__init__(module)
        self.norm = Norm(module)

    def forward(self, hidden_states, residual=None):
        if residual is None:
            return rms_norm(hidden_states.contiguous(), None, *self.norm.parts())[0]
        return tuple(rms_norm(hidden_states.contiguous(), residual.contiguous(), *self.norm.parts()))


class Projection(Model):
    products = None

    def forward(self, input):
        self.products = self.products or Products.of(self.module)
        return self.products(input)


class GatedMlp(Model):
    def __init__(self, module):
        super().__init__(module)
        self.mlp = Mlp(module)

    def forward(self, x):
        return self.mlp(x)


class Attention(Model):
    def __init__(self, module):
        super().__init__(module)
        self.decoding = Decoding(module)

    def forward(self, hidden_states, *args, **kwargs):
        if args or (layer := self.decoding.cache_layer(hidden_states, kwargs)) is None:
            return self.module(hidden_states, *args, **kwargs)
        return self.decoding(hidden_states, layer, kwargs), None


class DecoderLayer(Model):
    """Five launches for a token: each norm goes into the projection after it, and each residual into the one before."""

    def __init__(self, module):
        super().__init__(module)
        self.decoding = Decoding(module.self_attn, Norm(module.input_layernorm))
        self.mlp = Mlp(module.mlp, Norm(module.post_attention_layernorm))

    def forward(self, hidden_states, *args, **kwargs):
        if args:
            return self.module(hidden_states, *args, **kwargs)
        x = hidden_states
        if (layer := self.decoding.cache_layer(x, kwargs)) is not None:
            x = self.decoding(x, layer, kwargs, x)
        else:
            normed = rms_norm(x.contiguous(), None, *self.decoding.norm.parts())[0]
            x = x + self.module.self_attn(hidden_states=normed, **{"attention_mask": None, **kwargs})[0]
        return self.mlp(x, x)
