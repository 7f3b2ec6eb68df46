"""A researcher's edit either works or says why not. It never trains something else silently."""

import itertools
import queue

import numpy as np
import pytest
import torch
from torch import nn

from helpers import (
    assert_same_state,
    control_scripts,
    edit_constructor,
    load_actor_weights,
    load_buffer,
    load_checkpoint,
    off_policy_scripts,
    read_scalars,
    resume,
    train,
    transition_budget_scripts,
)

LINE = {"env_id": "envs:Line-v0"}
update_count = 0
shrink_rate = 0.0


def get_optimizers(agent):
    return {name: x for name, x in agent.named_children() if name.endswith("optimizer")}


def shrink_actor(agent, factor):
    with torch.no_grad():
        next(agent.actor.parameters()).mul_(factor)


def count_in_global(agent):
    global update_count
    update_count += 1
    if update_count % 7 == 0:
        shrink_actor(agent, 0.5)


def anneal_global(agent):
    global shrink_rate
    shrink_rate += 0.001
    shrink_actor(agent, 1 - shrink_rate)


def print_weight(agent):
    print("weight:", next(agent.actor.parameters()).sum().item())


@transition_budget_scripts
@pytest.mark.parametrize("edit", [count_in_global, anneal_global, print_weight])
def test_python_side_effects_match_no_compile(script, edit, monkeypatch, capsys, trace_only):
    update_agent = script.update_agent

    def edited_update(args, agent, *inputs, **named_inputs):
        edit(agent)
        return update_agent(args, agent, *inputs, **named_inputs)

    monkeypatch.setattr(script, "update_agent", edited_update)
    outputs = {}
    for compile in (False, True):
        globals().update(update_count=0, shrink_rate=0.0)
        train(script, f"run{compile}", compile=compile, **LINE)
        outputs[compile] = capsys.readouterr().out
    torch.testing.assert_close(load_actor_weights("runTrue"), load_actor_weights("runFalse"))
    assert outputs[True].count("weight:") == outputs[False].count("weight:")
    assert outputs[True].count("Training uncompiled, which is slower: ") == 1


@transition_budget_scripts
def test_decay_clipping_and_schedule_stay_compiled(script, monkeypatch, capsys, trace_only):
    step = script.Adam.step

    def clip_and_step(optimizer):
        nn.utils.clip_grad_norm_(optimizer.weights, 0.1)
        optimizer.rate_scale.mul_(0.99)
        step(optimizer)

    train(script, "unedited", **LINE)
    monkeypatch.setattr(script.Adam, "step", clip_and_step)
    edit_constructor(monkeypatch, script.Adam, lambda adam: setattr(adam, "weight_decay", 0.1))
    train(script, "eager", **LINE)
    train(script, "compiled", compile=True, **LINE)
    assert "Training uncompiled" not in capsys.readouterr().out
    torch.testing.assert_close(load_actor_weights("compiled"), load_actor_weights("eager"))
    assert not torch.allclose(load_actor_weights("compiled"), load_actor_weights("unedited"))


@off_policy_scripts
def test_torch_optimizer_and_scheduler_resume_exactly(script, monkeypatch):
    update_agent = script.update_agent

    def use_adamw(agent):
        del agent.actor_optimizer
        agent.actor_optimizer = torch.optim.AdamW(agent.actor.parameters(), 0.01)
        agent.actor_optimizer.rate_scale = torch.ones(())  # receives sac's own schedule
        agent.scheduler = torch.optim.lr_scheduler.StepLR(agent.actor_optimizer, 3, 0.5)
        agent.update_count = 0

    def update_and_schedule(args, agent, *inputs):
        metrics = update_agent(args, agent, *inputs)
        agent.scheduler.step()
        agent.update_count += 1
        return metrics

    edit_constructor(monkeypatch, script.Agent, use_adamw)
    monkeypatch.setattr(script, "update_agent", update_and_schedule)
    train(script, "whole", **LINE)
    train(script, "parts", total_timesteps=18, **LINE)
    resume(script, "parts", total_timesteps=30)
    assert_same_state("whole", "parts")
    attributes = load_checkpoint("parts")["agent_attributes"]
    assert attributes["update_count"] == attributes["scheduler"]["last_epoch"] == 20


def test_added_attributes_are_restored(script, monkeypatch):
    agents = []

    def add_attributes(agent):
        agent.visits = np.zeros(3)
        agent.history = []
        agent.optimizer_copy = torch.optim.SGD(agent.parameters(), lr=len(agents) + 1)
        if not agents:
            agent.visits += 5
            agent.history.append(0.5)
        agents.append(agent)

    edit_constructor(monkeypatch, script.Agent, add_attributes)
    train(script)
    resume(script, total_timesteps=31)
    assert agents[-1] is not agents[0]
    assert (agents[-1].visits.tolist(), agents[-1].history) == ([5, 5, 5], [0.5])
    assert agents[-1].optimizer_copy.param_groups[0]["lr"] == 1


def test_state_that_cannot_be_saved_is_named_before_any_update(script, monkeypatch, update_calls):
    edit_constructor(monkeypatch, script.Agent, lambda agent: setattr(agent, "jobs", queue.Queue()))
    with pytest.raises(script.RunError, match=r"cannot save Agent\.jobs"):
        train(script)
    assert not update_calls


@off_policy_scripts
def test_priorities_and_td_errors_work_and_resume_exactly(script, monkeypatch):
    sample = script.ReplayBuffer.sample
    update_agent = script.update_agent

    def add_priorities(buffer):
        buffer.priority = np.ones(len(buffer.obs))
        buffer.max_priority = 1.0

    def sample_and_prioritize(buffer, *inputs):
        buffer.priority[np.random.choice(len(buffer))] += 1  # raises if the buffer is empty
        buffer.max_priority = buffer.priority[: len(buffer)].max()
        return sample(buffer, *inputs)

    def update_with_td_errors(args, agent, batch, *inputs):
        return update_agent(args, agent, batch, *inputs) | {"td_error": 0 * batch.terminated + 2}

    edit_constructor(monkeypatch, script.ReplayBuffer, add_priorities)
    monkeypatch.setattr(script.ReplayBuffer, "sample", sample_and_prioritize)
    monkeypatch.setattr(script, "update_agent", update_with_td_errors)
    train(script, "whole", learning_starts=0)
    train(script, "parts", learning_starts=0, total_timesteps=18)
    resume(script, "parts", total_timesteps=30)
    assert_same_state("whole", "parts")
    assert load_buffer("parts")["priority"].sum() == 30 + 29
    assert read_scalars("losses/td_error", "whole") == [(30, 2)]


@off_policy_scripts
def test_relabelled_rows_do_not_change_the_schedule(script, monkeypatch, update_calls):
    add = script.ReplayBuffer.add

    def add_six_rows(*inputs, **named_inputs):
        for _ in range(6):
            add(*inputs, **named_inputs)

    monkeypatch.setattr(script.ReplayBuffer, "add", add_six_rows)
    train(script)
    assert len(update_calls) == 20
    assert len(load_buffer()["obs"]) == 6 * 30


@off_policy_scripts
def test_target_critic_is_in_eval_mode_and_follows_batch_norm(script, monkeypatch):
    build_hidden_layers = script.build_hidden_layers
    agents = []

    def build_regularized_layers(*sizes, **options):
        layers = build_hidden_layers(*sizes, **options)
        return layers.extend([nn.BatchNorm1d(sizes[-1]), nn.Dropout(0.1)])

    monkeypatch.setattr(script, "build_hidden_layers", build_regularized_layers)
    edit_constructor(monkeypatch, script.Agent, agents.append)
    train(script, **LINE)
    (agent,) = agents
    name = "value" if script.ALGORITHM == "diayn" else "critic"
    target = getattr(agent, f"{name}_target")
    assert not any(layer.training for layer in target.modules())
    assert all(x.training for x in itertools.chain(agent.critic.modules(), agent.actor.modules()))
    buffers = dict(getattr(agent, name).named_buffers())
    assert all(x.any() for key, x in buffers.items() if key.endswith("running_mean"))
    torch.testing.assert_close(dict(target.named_buffers()), buffers)


@control_scripts
def test_dropout_in_the_actor_resumes_exactly_and_is_off_in_evaluation(script, monkeypatch):
    edit_constructor(monkeypatch, script.Agent, lambda agent: agent.actor.append(nn.Dropout(0.1)))
    train(script, "whole", eval_freq=7, **LINE)
    train(script, "parts", total_timesteps=20, **LINE)
    result = resume(script, "parts", total_timesteps=30)
    assert_same_state("whole", "parts")
    assert resume(script, "parts", eval_only=True)["eval_return"] == result["eval_return"]
