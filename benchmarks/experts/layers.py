"""Rebuilds the layers that a policy.pt lists by class name and state dict."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

# Layers whose output depends on an argument that a state dict omits, such as LeakyReLU's slope,
# are left out: they would load as another function.
STATELESS_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "Dropout": nn.Identity,
    "Flatten": nn.Flatten,
    "GELU": nn.GELU,
    "Identity": nn.Identity,
    "Mish": nn.Mish,
    "ReLU": nn.ReLU,
    "SiLU": nn.SiLU,
    "Tanh": nn.Tanh,
}


class UnflattenImage(nn.Module):
    """(B, obs_dim) -> (B, C, H, W), where `axis_order` permutes the env's axes to C, H, W."""

    def __init__(self, env_shape: list[int], axis_order: list[int]) -> None:
        super().__init__()
        self.env_shape = tuple(env_shape)
        self.axis_order = axis_order
        self.pixel_count = math.prod(env_shape)

    def forward(self, obs: Tensor) -> Tensor:
        return obs.unflatten(1, self.env_shape).permute(0, *(1 + axis for axis in self.axis_order))


def build_layer(class_name: str, stored_state: Mapping[str, Tensor]) -> nn.Module:
    state = {name: torch.as_tensor(value) for name, value in stored_state.items()}
    layer: nn.Module
    match class_name:
        case "Linear":
            out_features, in_features = state["weight"].shape
            layer = nn.Linear(in_features, out_features, bias="bias" in state)
        case "Conv2d":
            out_channels, in_channels, kernel_size, _ = state["weight"].shape
            layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride=kernel_size // 2)
        case "BatchNorm1d":
            layer = nn.BatchNorm1d(len(state["running_mean"]), affine="weight" in state)
        case "LayerNorm" if "weight" in state:
            layer = nn.LayerNorm(state["weight"].shape, bias="bias" in state)
        case "Image":
            return UnflattenImage(state["shape"].tolist(), state["axes"].tolist())
        case _ if class_name in STATELESS_LAYERS:
            layer = STATELESS_LAYERS[class_name]()
        case _:
            raise ValueError(
                f"its {class_name} layer cannot be rebuilt from policy.pt; load the run's "
                "checkpoint.pt with the script that trained it, in a module:function"
            )
    layer.load_state_dict(state)
    return layer
