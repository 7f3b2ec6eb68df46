"""The pieces that the scripts share. test_copies.py makes one test of each enough."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sac
from helpers import build_args


@given(st.floats(1e-4, 1e-1), st.sampled_from([1e-8, 1.0, 1e4]), st.sampled_from([0.0, 0.1]))
def test_adam_matches_torch_adamw_with_a_schedule(lr, loss_scale, weight_decay):
    torch.manual_seed(0)
    network = nn.Linear(3, 2)
    reference_network = copy.deepcopy(network)
    adam = sac.Adam(network.parameters(), lr, weight_decay)
    reference = torch.optim.AdamW(reference_network.parameters(), lr, weight_decay=weight_decay)
    for index, inputs in enumerate(torch.randn(20, 4, 3)):
        adam.rate_scale.fill_(1 - index / 20)
        reference.param_groups[0]["lr"] = lr * (1 - index / 20)
        for model, optimizer in ((network, adam), (reference_network, reference)):
            (loss_scale * model(inputs).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_adam_momentum_decays_to_zero_and_not_to_a_subnormal():
    weight = nn.Parameter(torch.zeros(1))
    adam = sac.Adam([weight], 0.1)
    for gradient in [1.0] + [0.0] * 1000:
        weight.grad = torch.tensor([gradient])
        adam.step()
    assert adam.exp_avg[0].item() == 0


def test_adam_skips_frozen_weights():
    network = nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.Linear(3, 1))
    before = copy.deepcopy(network)
    network(torch.randn(8, 2)).sum().backward()
    sac.Adam(network.parameters(), 0.1, weight_decay=0.1).step()
    assert torch.equal(network[0].weight, before[0].weight)
    assert not torch.equal(network[1].bias, before[1].bias)


@given(st.integers(1, 4))
def test_value_head_equals_linear(in_features):
    head = sac.ValueHead(in_features)
    features = torch.randn(5, in_features)
    torch.testing.assert_close(head(features), features @ head.weight.T + head.bias)


def test_values_are_not_rounded_under_bf16():
    critic = sac.TwinCritic(2, (8,), layer_norm=True)
    for network in critic:
        nn.init.zeros_(network[-1].weight)
        nn.init.constant_(network[-1].bias, 501.25)
    with torch.autocast("cpu", torch.bfloat16):
        assert critic(torch.ones(1, 1), torch.ones(1, 1)).tolist() == [[501.25], [501.25]]


@given(st.sampled_from([0.0, 1e3, -1e4]), st.sampled_from([0.1, 1.0, 1e3]))
def test_normalizer_standardises(offset, scale):
    normalizer = sac.Normalizer(2, "standardize")
    noisy, constant = offset + scale * torch.randn(30, 256), torch.full((30, 256), offset + 0.1)
    batches = torch.stack([noisy, constant], -1)
    for batch in batches:
        normalizer.update(batch)
    output = normalizer(batches.flatten(0, 1))
    assert output[:, 0].mean().item() == pytest.approx(0, abs=0.05)
    assert output[:, 0].std().item() == pytest.approx(1, abs=0.05)
    assert output[:, 1].abs().max() < 1e-5  # rounding error in a constant is not amplified


def test_normalizer_standardises_a_feature_of_scale_1e_minus_9():
    normalizer = sac.Normalizer(1, "standardize")
    obs = torch.tensor([[1e-9], [3e-9]])
    normalizer.update(obs)
    assert normalizer(obs).flatten().tolist() == pytest.approx([-1, 1])


def test_change_in_a_constant_feature_does_not_saturate():
    normalizer = sac.Normalizer(2, "standardize")
    normalizer.update(torch.tensor([[9.8125, 0.0]] * 256))  # 9.81 as float16 stores it
    output = normalizer(torch.tensor([9.81, 0.5]))
    assert output.tolist() == pytest.approx([-0.0025 / 9.8125, 0.5], abs=1e-6)


@pytest.mark.parametrize(("mode", "expected"), [("center", [50, -50]), ("off", [1050, 950])])
def test_normalizer_center_and_off_modes(mode, expected):
    normalizer, obs = sac.Normalizer(1, mode), torch.tensor([[1050.0], [950.0]])
    normalizer.update(obs)
    assert normalizer(obs).flatten().tolist() == expected


@given(st.integers(1, 8), st.integers(1, 20))
def test_buffer_holds_the_latest_transitions_and_restores_them(capacity, add_count):
    args = build_args(sac, buffer_size=capacity, batch_size=1)
    buffer = sac.ReplayBuffer(1, 2, args)
    for n in range(add_count):
        action = np.array([n, -n])
        buffer.add(
            obs=n, action=action, reward=2 * n, next_obs=n + 1, terminated=n % 2, step_count=1
        )
    restored = sac.ReplayBuffer(1, 2, args)
    sac.set_attributes(restored, sac.get_attributes(buffer))
    batch = restored.sample(400, torch.device("cpu"))
    n = batch.obs[:, 0]
    assert set(n.tolist()) == set(range(max(add_count - capacity, 0), add_count))
    expected = (n[:, None], torch.stack([n, -n], 1), 2 * n, n[:, None] + 1, n % 2, torch.ones(400))
    torch.testing.assert_close(tuple(batch), expected)
