"""MAPO's gradient estimator, exploration, memory and policy."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mapo
from helpers import build_args

PROGRAMS = list(itertools.product(range(3), repeat=2))
REWARDS = {(0, 0): 1, (0, 1): 2, (1, 2): 1, (2, 0): 0.5, (2, 2): 1}


class PairState:
    seen = (1,)
    binds = -1

    def __init__(self, tokens=()):
        self.tokens = tokens
        self.valid = [0, 1, 2] if len(tokens) < 2 else []

    def then(self, token):
        return PairState((*self.tokens, token))


class Pairs:
    """A task and its one problem. Of nine programs, five are rewarded."""

    num_tokens = 3
    num_variables = 0
    start = PairState

    def features(self):
        return np.ones((1, 1)), np.zeros((0, 1)), np.zeros((0, 1, 1))

    def reward(self, state):
        return REWARDS.get(state.tokens, 0)

    def promising(self, state):
        return state.valid

    def show(self, state):
        return {"program": state.tokens}


def build_learner(known=(), problem_count=1, **changes):
    """Settings, a policy, and a memory in which every problem has the programs `known`."""
    args = build_args(mapo, **{"dropout": 0, "memory_size": 50, "min_weight": 0} | changes)
    memory = mapo.Memory(args, problem_count)
    for programs in memory.programs:
        programs.update(dict.fromkeys(known))
    return args, mapo.Policy(mapo.get_policy_sizes(Pairs(), Pairs()), args), memory


def build_trace(problem, tokens):
    rollout = mapo.Rollout.start(0, problem)
    for token in tokens:
        rollout = rollout.append_token(token)
    return rollout.build_trace(problem)


def score_programs(policy, problems, programs_by_row):
    encoding, state = policy.encode(mapo.stack_features([x.features() for x in problems]))
    traces = [
        [build_trace(problem, tokens) for tokens in programs]
        for problem, programs in zip(problems, programs_by_row, strict=True)
    ]
    programs = mapo.stack_programs(traces, state.used.shape[1])
    return mapo.compute_log_likelihood(policy, encoding, state, programs)


def estimate_gradients(count, rewards=REWARDS, **changes):
    """The gradients that `count` independent samples give, and the exact one for `rewards`."""
    known = [(0, 0), (0, 1), (1, 2)]
    args, policy, memory = build_learner(known, count, explore=False, clip=0, **changes)
    log_prob = score_programs(policy, [Pairs()], [PROGRAMS])
    scores = [torch.autograd.grad(x, policy.shared_keys, retain_graph=True)[0] for x in log_prob]
    scores = torch.stack(scores).flatten(1)
    reward = torch.tensor([rewards.get(tokens, 0) for tokens in PROGRAMS])

    batch, _ = mapo.sample(args, policy, memory, dict.fromkeys(range(count), Pairs()))
    rows = batch.programs.steps.row[batch.programs.step_indices[:, 0]]
    first, second = batch.programs.tokens.T
    weights = torch.zeros(count, 9)  # a problem that the batch omits has a zero gradient
    weights.index_put_((rows, 3 * first + second), batch.weights, accumulate=True)
    return weights @ scores, (log_prob.detach().exp() * reward) @ scores


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"baseline": False},
        {"inside_samples": 1},
        {"min_weight": 0.3},
        {"objective": "reinforce"},
        {"reward_mode": "best", "rewards": {(0, 1): 1}},
    ],
    ids=["enumerated", "no-baseline", "sampled", "rounded", "reinforce", "best"],
)
def test_estimator_is_unbiased(changes):
    samples, exact = estimate_gradients(3000, **changes)
    error = samples.std(0).norm() / math.sqrt(3000)
    assert (samples.mean(0) - exact).norm() < 3 * error + 1e-6 < 0.3 * exact.norm()


@pytest.mark.parametrize("baseline", [False, True])
def test_variance_is_below_reinforce(baseline):
    def measure_variance(objective):
        torch.manual_seed(0)
        return estimate_gradients(1000, objective=objective, baseline=baseline)[0].var(0).sum()

    assert measure_variance("mapo") < 0.6 * measure_variance("reinforce")


@given(st.lists(st.floats(-3, 3), min_size=5, max_size=5), st.integers(0, 3), st.booleans())
def test_expected_weights_give_the_exact_gradient(logits, size, baseline):
    args = build_args(mapo, clip=0, baseline=baseline)
    pi = torch.tensor(logits).softmax(0)
    reward = torch.tensor([1, 2, 0.5, 1, 0])
    weights = torch.zeros(5)
    for index in range(5):
        outside_reward = None if index < size else reward[index].item()
        inside, outside = mapo.compute_mapo_weights(
            args, pi[:size].log(), reward[:size], outside_reward
        )
        weights[:size] += pi[index] * inside
        weights[index] += pi[index] * outside
    expected = pi * (reward - pi @ reward)  # the gradient of the expected reward by the logits
    torch.testing.assert_close(weights - weights.sum() * pi, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("log_prob", "outside_reward", "expected"),
    [
        (np.log([0.01, 0.03]), 1.0, [0.025, 0.075, 0.9 / 0.96]),
        (np.log([0.1, 0.3]), 1.0, [0.1, 0.3, 1]),
        ([-900, -900], None, [0.05, 0.05, 0]),
        ([], 1.0, [1]),
    ],
    ids=["clipped", "unclipped", "underflow", "empty"],
)
def test_clipped_weights(log_prob, outside_reward, expected):
    log_prob = torch.tensor(log_prob, dtype=torch.float32)
    inside, outside = mapo.compute_mapo_weights(
        build_args(mapo, baseline=False), log_prob, torch.ones_like(log_prob), outside_reward
    )
    assert [*inside, outside] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("objective", "expected"), [("mml", [0.25, 0.75]), ("hard-em", [0, 1]), ("iml", [0.5, 0.5])]
)
def test_likelihood_weights(objective, expected):
    args = build_args(mapo, objective=objective)
    weights = mapo.compute_likelihood_weights(args, torch.tensor([0.01, 0.03]).log(), torch.ones(2))
    assert weights.tolist() == pytest.approx(expected)


def test_rounding_drops_small_weights_and_keeps_their_means():
    rounded = mapo.round_small_weights(torch.tensor([2, 0.5, -0.02, 0]).repeat(10_000, 1), 0.1)
    assert rounded[:, 2].unique().tolist() == pytest.approx([-0.2, 0])
    assert rounded.mean(0).tolist() == pytest.approx([2, 0.5, -0.02, 0], abs=0.002)


def test_exploration_tries_every_program_once_under_a_peaked_policy():
    _, policy, memory = build_learner()
    policy.shared_keys.data *= 30
    encoding, state = policy.encode(mapo.stack_features([Pairs().features()]))
    results = []
    for _ in range(20):
        results += mapo.roll_out(policy, encoding, state, memory, {0: Pairs()}, [(0, True)])
    assert sorted(trace.tokens for _, trace in results) == PROGRAMS
    assert (0,) in memory.exhausted


@pytest.mark.parametrize("rate", [0.1, 0.01])
def test_bloom_filter_has_its_error_rate_and_no_false_negatives(rate):
    halves = [mapo.BloomFilter(4000, rate) for _ in range(2)]
    for number in range(4000):
        halves[number % 2].add((number, 1))
    merged, other = halves
    merged.load_state_dict(other.state_dict())
    assert all((number, 1) in merged for number in range(4000))
    false_positive_count = sum((number, 2) in merged for number in range(40_000))
    assert false_positive_count / 40_000 == pytest.approx(rate, rel=0.15)


def test_full_memory_keeps_the_highest_expected_rewards():
    known = list(REWARDS)
    args, policy, memory = build_learner(known, memory_size=2)
    values = score_programs(policy, [Pairs()], [known]).exp() * torch.tensor([*REWARDS.values()])
    mapo.sample(args, policy, memory, {0: Pairs()})
    assert {known[index] for index in values.topk(2).indices} <= memory.programs[0].keys()
    assert len(memory.programs[0]) <= 3  # with the new sample


def test_stored_programs_that_the_task_rejects_are_dropped():
    _, _, memory = build_learner([(0, 1), (1, 1), (0, 7), (0,), (0, 1, 2), (2, 2)])
    with pytest.warns(UserWarning, match="dropping stored programs"):
        traces = memory.get_traces(0, Pairs())
    assert [(x.tokens, x.reward) for x in traces] == [((0, 1), 2), ((2, 2), 1)]
    assert list(memory.programs[0]) == [(0, 1), (2, 2)]


def test_decoder_recurrence_equals_torch_lstm():
    lstm = torch.nn.LSTM(4, 4)
    inputs, hidden, cell = torch.randn(3, 1, 5, 4)
    projected = inputs[0] @ lstm.weight_ih_l0.T + lstm.bias_ih_l0 + lstm.bias_hh_l0
    state = mapo.step_lstm(lstm.weight_hh_l0, projected, torch.cat([hidden[0], cell[0]], 1))
    torch.testing.assert_close(state, torch.cat(lstm(inputs, (hidden, cell))[1], 2)[0])


def enumerate_programs(state, tokens=()):
    programs = [enumerate_programs(state.then(token), (*tokens, token)) for token in state.valid]
    return list(itertools.chain(*programs)) or [tokens]


def test_tree_scoring_and_beam_search_agree_under_padding():
    args = build_args(mapo, hidden_sizes=(8, 8), beam_size=1024)
    task = mapo.Arithmetic()
    problems = sorted(task.problems("dev")[:9], key=lambda problem: len(problem.text.split()))
    problems = [problems[-1], problems[0]]
    policy = mapo.Policy(mapo.get_policy_sizes(task, problems[0]), args).eval()
    programs = enumerate_programs(problems[1].start())

    log_prob = score_programs(policy, problems, [programs[:3], programs])[3:]
    assert log_prob.exp().sum().item() == pytest.approx(1, abs=1e-4)
    for index in (0, 500, len(programs) - 1):
        unbatched = score_programs(policy, problems[1:], [[programs[index]]])
        torch.testing.assert_close(unbatched[0], log_prob[index])
    _, prediction = mapo.run_beam_search(args, policy, problems)
    assert prediction.rollout.tokens == programs[log_prob.argmax()]
    assert prediction.log_prob == pytest.approx(log_prob.max().item(), abs=1e-4)


def test_search_respects_its_limits():
    assert mapo.search_programs(Pairs(), 50, 100) == list(REWARDS)
    assert mapo.search_programs(Pairs(), 2, 100) == [(0, 0), (0, 1)]
    assert mapo.search_programs(Pairs(), 50, 6) == [(0, 0), (0, 1)]


def test_batches_cover_each_pass_and_continue_from_any_index():
    args = build_args(mapo, batch_size=5)
    problems = mapo.Arithmetic().problems("dev")

    def get_batches(start):
        batches = mapo.iterate_batches(args, problems, range(1, 200, 2), start)
        return [list(batch) for batch in itertools.islice(batches, 40 - start)]

    batches = get_batches(0)
    assert sorted(itertools.chain(*batches[:20])) == list(range(1, 200, 2))
    assert sorted(itertools.chain(*batches[20:])) == list(range(1, 200, 2))
    assert batches[:20] != batches[20:]
    assert get_batches(13) == batches[13:]


def test_arithmetic_splits_share_no_features():
    def get_inputs(split):
        problems = mapo.Arithmetic().problems(split)
        return {b"".join(array.tobytes() for array in problem.features()) for problem in problems}

    train, dev, test = map(get_inputs, ("train", "dev", "test"))
    assert not (train & dev or train & test or dev & test)
    assert min(len(dev), len(test)) > 40
    assert all(mapo.search_programs(x, 1, 10_000) for x in mapo.Arithmetic().problems("dev")[:50])
