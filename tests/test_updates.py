"""Each script's update, compiled and eager, against a reference written with standard torch modules."""

import contextlib
import copy
import functools
import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_obs_space, skip_if_torch_cannot_compile
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import a2c_atari
import dqn_per
import sac_continuous
import sac_discrete_perdp

BATCH_SIZE = 24
eager_and_compiled = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def reset_torch():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Sets the default device of new tensors, including the reference's."""
    with torch.device("cuda") if request.param == "cuda" else contextlib.nullcontext():
        yield request.param


def make_agent(module, *dimensions, **settings):
    args = module.Args(**{"device": "cpu", "threads": 1, "hidden_size": 32, "compile": False} | settings)
    if args.compile:
        skip_if_torch_cannot_compile()
    module.configure_torch(args, prefer_gpu=False)
    return module.Agent(args, *dimensions)


def to_nn_linear(layers, ensemble_index=0):
    """Returns a copy of layers, with one member of each EnsembleLinear as an nn.Linear."""

    def convert_layer(layer):
        if isinstance(layer, nn.ReLU | nn.Linear):
            return copy.deepcopy(layer)
        linear = nn.Linear(*layer.weight.shape[1:])
        linear.load_state_dict({"weight": layer.weight[ensemble_index].T, "bias": layer.bias[ensemble_index, 0]})
        return linear

    return nn.Sequential(*map(convert_layer, layers))


def split_critics(layers):
    return nn.ModuleList(to_nn_linear(layers, index) for index in (0, 1))


def assert_parameters_close(network, reference):
    for param, expected in zip(network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(param, expected, atol=2e-5, rtol=1e-4)


def step_optimizer(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class ReferenceSAC:
    """Copies of a SAC agent's initial networks, with their own optimizers."""

    def __init__(self, actor_layers, critic_layers, policy_lr, q_lr):
        self.actor = to_nn_linear(actor_layers)
        self.critics = split_critics(critic_layers)
        assert not torch.equal(self.critics[0][0].weight, self.critics[1][0].weight)
        self.target_critics = copy.deepcopy(self.critics)
        self.log_alpha = torch.tensor(math.log(0.5), requires_grad=True)
        self.q_optimizer = torch.optim.Adam(self.critics.parameters(), q_lr)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), policy_lr)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], q_lr)

    def update_critics(self, batch, td_errors):
        """Returns the absolute TD error, averaged over the two critics."""
        step_optimizer(self.q_optimizer, sum(0.5 * (batch.weight * error**2).mean() for error in td_errors))
        return (td_errors[0].abs() + td_errors[1].abs()) / 2

    def assert_matches(self, actor_layers, critic_layers, log_alpha):
        assert_parameters_close(to_nn_linear(actor_layers), self.actor)
        assert_parameters_close(split_critics(critic_layers), self.critics)
        torch.testing.assert_close(log_alpha, self.log_alpha)


def make_continuous_batch(size=BATCH_SIZE):
    return sac_continuous.Batch(
        obs=torch.randn(size, 18),
        action=torch.rand(size, 2) * 2 - 1,
        reward=torch.randn(size),
        next_obs=torch.randn(size, 18),
        discount=0.99 * torch.rand(size).round(),
        weight=torch.rand(size),
        index=np.arange(size),
    )


def make_discrete_batch(module):
    batch = module.Batch(*make_continuous_batch())
    return batch._replace(action=torch.randint(3, (BATCH_SIZE,)), reward=3 * batch.reward)


def make_frames():
    return torch.randint(256, (BATCH_SIZE, 4, 84, 84), dtype=torch.uint8)


@torch.no_grad()
def set_constant_output(layers, *outputs):
    layers[-1].weight.zero_()
    layers[-1].bias.copy_(torch.tensor(outputs).view_as(layers[-1].bias))


@eager_and_compiled
def test_sac_update_matches_reference(compile, device):
    agent = make_agent(sac_continuous, 18, 2, device=device, compile=compile, alpha=0.5, tau=0.3, q_lr=1e-3)
    reference = ReferenceSAC(agent.actor.net, agent.critics.net, policy_lr=5e-4, q_lr=1e-3)

    def sample_action(obs):
        mean, log_std = reference.actor(obs).chunk(2, 1)
        normal = Normal(mean, log_std.exp())
        sample = normal.rsample()
        return sample.tanh(), (normal.log_prob(sample) - torch.log(1 - sample.double().tanh() ** 2).float()).sum(1)

    def compute_q_values(critics, obs, action):
        return [critic(torch.cat([obs, action], 1))[:, 0] for critic in critics]

    for seed in range(3):
        batch = make_continuous_batch()
        alpha = reference.log_alpha.exp().item()
        torch.manual_seed(seed)
        td_error, _ = sac_continuous.run_update(agent.update, batch)
        torch.manual_seed(seed)
        with torch.no_grad():
            action, log_pi = sample_action(batch.next_obs)
            next_value = torch.min(*compute_q_values(reference.target_critics, batch.next_obs, action)) - alpha * log_pi
            target = batch.reward + batch.discount * next_value
        td_errors = [q_value - target for q_value in compute_q_values(reference.critics, batch.obs, batch.action)]
        torch.testing.assert_close(td_error, reference.update_critics(batch, td_errors).cpu())
        action, log_pi = sample_action(batch.obs)
        q_value = torch.min(*compute_q_values(reference.critics, batch.obs, action))
        step_optimizer(reference.actor_optimizer, (alpha * log_pi - q_value).mean())
        step_optimizer(reference.alpha_optimizer, -(reference.log_alpha * (log_pi.detach() - 2)).mean())
        for target_param, param in zip(
            reference.target_critics.parameters(), reference.critics.parameters(), strict=True
        ):
            target_param.data = 0.7 * target_param.data + 0.3 * param.data
    reference.assert_matches(agent.actor.net, agent.critics.net, agent.log_alpha)
    assert_parameters_close(split_critics(agent.target_critics.net), reference.target_critics)
    assert agent.args.compile == compile  # no fallback to eager mode


@pytest.mark.parametrize(
    ("q_values", "endings", "rewards", "td_errors", "loss"),
    [
        ((0, 0), [(False, True), (True, False)], [1, 1], [10, 1], (100 + 0.25) / 2),  # only truncation bootstraps
        ((1, -1), [(True, True)] * 2, [0, 0], [1, 1], (1 + 0.25) / 2),  # opposite TD errors do not cancel
        ((0, 0), [(True, False)] * 2, [1, 2], [1, 2], 1),  # weights apply elementwise
    ],
)
def test_sac_worked_examples(q_values, endings, rewards, td_errors, loss):
    agent = make_agent(sac_continuous, 1, 1, gamma=0.9, alpha=1e-20, autotune=False, buffer_size=2)
    set_constant_output(agent.critics.net, *q_values)
    set_constant_output(agent.target_critics.net, 10, 11)
    storage = sac_continuous.Storage(agent.args, 1, 1)
    for reward, (terminated, truncated) in zip(rewards, endings, strict=True):
        storage.add(sac_continuous.Transition(np.ones(1), 0, reward, np.ones(1), terminated, truncated, {}, 1))
    td_error, metrics = agent.update(storage.batch(np.arange(2), np.array([1, 0.25])))
    assert td_error.tolist() == pytest.approx(td_errors)
    assert metrics["losses/qf_loss"].item() == pytest.approx(loss)
    assert agent.log_alpha == torch.tensor(math.log(1e-20))


def test_matmul_keeps_float32_precision():
    sac_continuous.configure_torch(sac_continuous.Args(device="cpu"), prefer_gpu=False)
    inputs, weight = torch.randn(2, 2, 256, 256)
    assert (inputs @ weight - inputs.double() @ weight.double()).abs().max() < 1e-3  # the error in bfloat16 is 0.1


def test_tanh_correction_is_finite_for_large_inputs(monkeypatch):
    mean = torch.tensor([[10.0], [20.0], [-20.0]], requires_grad=True)
    actor = sac_continuous.Actor(1, 1, 1, sac_continuous.identity)
    monkeypatch.setattr(actor, "forward", lambda obs: (mean, torch.zeros(3, 1)))
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    _, log_pi = actor.sample(torch.zeros(3, 1))
    correction = -0.5 * math.log(2 * math.pi) - log_pi
    assert correction.tolist() == pytest.approx([-18.6137, -38.6137, -38.6137], abs=1e-4)
    assert torch.autograd.grad(correction.sum(), mean)[0].flatten().tolist() == pytest.approx([-2, -2, 2])


def make_dqn_agent(**settings):
    agent = make_agent(dqn_per, make_obs_space((18,)), 3, learning_rate=1e-3, **settings)
    for param in agent.target_network.parameters():
        param.add_(0.1 * torch.randn_like(param))
    return agent


@pytest.mark.parametrize(
    ("compile", "double", "dueling"), [(False, False, False), (False, True, False), (True, True, True)]
)
def test_dqn_update_matches_reference(compile, double, dueling, device):
    agent = make_dqn_agent(compile=compile, device=device, double=double, dueling=dueling)
    reference = copy.deepcopy(agent.q_network)
    target_reference = copy.deepcopy(agent.target_network)
    optimizer = torch.optim.Adam(reference.parameters(), 1e-3)
    rows = range(BATCH_SIZE)

    def compute_q_values(network, obs):
        features = network.encoder(obs)
        output = network.action_head(features)
        return network.value_head(features) + output - output.mean(1, keepdim=True) if dueling else output

    for _ in range(3):
        batch = make_discrete_batch(dqn_per)
        td_error, _ = dqn_per.run_update(agent.update, batch)
        next_q_values = compute_q_values(target_reference, batch.next_obs)
        next_action = compute_q_values(reference, batch.next_obs).argmax(1)
        next_value = next_q_values[rows, next_action] if double else next_q_values.max(1).values
        error = compute_q_values(reference, batch.obs)[rows, batch.action] - batch.reward - batch.discount * next_value
        step_optimizer(optimizer, (batch.weight * torch.where(error.abs() < 1, error**2 / 2, error.abs() - 0.5)).mean())
        torch.testing.assert_close(td_error, error.abs().cpu())
    assert_parameters_close(agent.q_network, reference)
    dqn_per.soft_update(agent.target_network, agent.q_network, tau=0.25)
    expected_bias = 0.75 * target_reference.encoder[0].bias + 0.25 * reference.encoder[0].bias
    torch.testing.assert_close(agent.target_network.encoder[0].bias, expected_bias)
    assert agent.args.compile == compile


@pytest.mark.parametrize("obs_shape", [(5,), (4, 84, 84)])
def test_dueling_streams_have_separate_hidden_layers(obs_shape):
    network = dqn_per.QNetwork(make_obs_space(obs_shape), 3, 16, dueling=True, normalize=lambda obs: obs)
    q_values = network(torch.rand(4, *obs_shape) * 255)
    state_value = q_values.mean(1)
    advantage_gap = q_values[:, 0] - q_values[:, 1]
    hidden_weights = network.value_head[0].weight, network.action_head[0].weight
    for output, expected in (state_value, [True, False]), (advantage_gap, [False, True]):
        gradients = torch.autograd.grad(output.sum(), hidden_weights, retain_graph=True)
        assert [gradient.abs().max().item() > 1e-4 for gradient in gradients] == expected


def test_change_between_compiled_updates_takes_effect(device):
    agent = make_dqn_agent(compile=True, device=device)
    batch = make_discrete_batch(dqn_per)
    for update_index in range(9):  # three per variant, because a CUDA graph is first replayed in the third call
        if update_index == 3:
            agent.args.double = False
            agent.optimizer.param_groups[0]["lr"] = 0.05
        if update_index == 6:
            batch = dqn_per.Batch(*(column[:7] for column in batch))
        reference = copy.deepcopy(agent)
        torch.testing.assert_close(dqn_per.run_update(agent.update, batch), reference.update(batch), check_device=False)
        assert_parameters_close(agent.q_network, reference.q_network)
    assert agent.args.compile


@eager_and_compiled
def test_discrete_sac_update_matches_reference(compile, device):
    agent = make_agent(
        sac_discrete_perdp, make_obs_space((18,)), 3, device=device, compile=compile, alpha=0.5, policy_lr=1e-3
    )
    reference = ReferenceSAC(agent.actor.head, agent.critics.head, policy_lr=1e-3, q_lr=3e-4)

    def compute_soft_value_and_entropy(critics, obs):
        policy = Categorical(logits=reference.actor(obs))
        q_values = torch.min(critics[0](obs), critics[1](obs)).detach()
        soft_value = (policy.probs * q_values).sum(1) + reference.log_alpha.exp().item() * policy.entropy()
        return soft_value, policy.entropy().detach()

    for _ in range(3):
        batch = make_discrete_batch(sac_discrete_perdp)
        td_error, _ = sac_discrete_perdp.run_update(agent.update, batch)
        next_value, _ = compute_soft_value_and_entropy(reference.target_critics, batch.next_obs)
        target = batch.reward + batch.discount * next_value.detach()
        td_errors = [critic(batch.obs)[range(BATCH_SIZE), batch.action] - target for critic in reference.critics]
        soft_value, entropy = compute_soft_value_and_entropy(reference.critics, batch.obs)
        torch.testing.assert_close(td_error, reference.update_critics(batch, td_errors).cpu())
        step_optimizer(reference.actor_optimizer, -soft_value.mean())
        step_optimizer(reference.alpha_optimizer, (reference.log_alpha * (entropy - 0.89 * math.log(3))).mean())
    reference.assert_matches(agent.actor.head, agent.critics.head, agent.log_alpha)
    assert agent.args.compile == compile


def test_discrete_sac_is_invariant_to_background():
    def compute_outputs(background):
        torch.manual_seed(0)
        agent = make_agent(sac_discrete_perdp, make_obs_space((4, 84, 84)), 9)
        agent.set_background(np.array([background - 1, background + 1]).reshape(2, -1))
        obs = make_frames() // 2 + torch.from_numpy(background)
        next_obs = make_frames() // 2 + torch.from_numpy(background)
        batch = make_discrete_batch(sac_discrete_perdp)._replace(obs=obs, next_obs=next_obs)
        return agent.get_action(obs), agent.get_deterministic_action(obs), agent.update(batch)

    background = np.random.default_rng(0).integers(1, 128, (84, 84), np.uint8)
    torch.testing.assert_close(compute_outputs(background), compute_outputs(np.ones_like(background)), rtol=0, atol=0)


@pytest.mark.parametrize(("policy", "direction"), [([0.9, 0.1], 1), ([0.5, 0.5], -1)])
def test_discrete_alpha_moves_entropy_toward_target(policy, direction):
    agent = make_agent(sac_discrete_perdp, make_obs_space((18,)), 2, alpha=1, target_entropy_scale=0.8)
    set_constant_output(agent.actor.head, *np.log(policy))
    assert agent.get_action(torch.zeros(20_000, 18)).float().mean() == pytest.approx(policy[1], abs=0.01)
    agent.update(make_discrete_batch(sac_discrete_perdp)._replace(action=torch.zeros(BATCH_SIZE, dtype=int)))
    assert agent.log_alpha.sign() == direction


@eager_and_compiled
def test_a2c_update_matches_reference(compile, device):
    agent = make_agent(a2c_atari, 9, device=device, compile=compile)
    reference = copy.deepcopy(agent.network)
    square_averages = [torch.ones_like(param) for param in reference.parameters()]
    for learning_rate, advantage_scale, is_clipped in (0.1, 5, True), (0.05, 0.01, False):
        obs = make_frames()
        rollout_features = [agent.get_action_and_value(half.numpy(force=True))[2] for half in obs.chunk(2)]
        activations = obs / 255
        for convolution in reference.cnn.layers:
            activations = F.relu(convolution(activations))
        hidden = F.relu(reference.hidden(activations.permute(0, 2, 3, 1).reshape(BATCH_SIZE, -1)))
        policy = Categorical(logits=reference.actor(hidden))
        value = reference.critic(hidden)[:, 0]
        returns = value.detach() + advantage_scale * torch.randn(BATCH_SIZE)
        batch = a2c_atari.Batch(torch.cat(rollout_features), torch.randint(9, (BATCH_SIZE,)), returns)
        agent.optimizer.param_groups[0]["lr"] = learning_rate
        metrics = agent.update(batch)
        policy_loss = -(policy.log_prob(batch.action) * (returns - value.detach())).mean()
        reference.zero_grad()
        (policy_loss + 0.25 * F.mse_loss(value, returns) - 0.01 * policy.entropy().mean()).backward()
        assert (nn.utils.clip_grad_norm_(reference.parameters(), 0.5) > 0.5) == is_clipped
        for param, square_average in zip(reference.parameters(), square_averages, strict=True):
            square_average.copy_(0.99 * square_average + 0.01 * param.grad**2)
            param.data -= learning_rate * param.grad / torch.sqrt(square_average + 1e-5)
        assert metrics["losses/entropy"].item() == pytest.approx(math.log(9), abs=0.01)
    assert_parameters_close(agent.network, reference)
    assert agent.args.compile == compile


@pytest.mark.parametrize(
    ("square_average", "expected_step"),
    [(None, 0.00100503), (0, 0.316070)],  # from 0, eps outside the root would give 9.09
    ids=["initial state", "zero mean square"],
)
def test_rmsprop_matches_tensorflow(square_average, expected_step):
    param = torch.zeros((), requires_grad=True)
    optimizer = a2c_atari.TensorFlowRMSprop([param], lr=1)
    if square_average is not None:
        optimizer.state[param]["square_avg"].fill_(square_average)
    param.grad = torch.tensor(1e-3)
    optimizer.step()
    assert param.item() == pytest.approx(-expected_step, rel=1e-5)


class TensorRecorder(TorchDispatchMode):
    """Records the devices and floating-point dtypes of all operators, and each transfer between devices."""

    def __init__(self):
        super().__init__()
        self.devices = set()
        self.float_dtypes = set()
        self.transfers = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.transfers.append((kwargs["device"].type, kwargs.get("non_blocking", False)))
            return torch.zeros_like(args[0], device=kwargs["device"])
        result = None if "fused_adam" in str(operator) else operator(*args, **kwargs or {})  # it has no meta kernel
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if not operator.is_view:
            self.devices |= {tensor.device.type for tensor in tensors}
        self.float_dtypes |= {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        return result


@pytest.mark.parametrize("module", [sac_continuous, dqn_per, sac_discrete_perdp, a2c_atari])
def test_update_stays_on_device_in_float32_with_one_transfer_each_way(module, monkeypatch):
    """The meta device has no values, so a host synchronization such as .item() fails on it."""
    adam_module = inspect.getmodule(torch.optim.Adam)
    monkeypatch.setattr(adam_module, "_device_dtype_check_for_fused", lambda *_, **__: None)  # it refuses meta
    args = module.Args(env_id="ALE/Pong-v5", device="meta", hidden_size=32, compile=False)
    if module is a2c_atari:
        agent = module.Agent(args, 3)
        rollout = module.Rollout(args)
        rollout.features = [agent.network.cnn(torch.zeros(80, 4, 84, 84, dtype=torch.uint8, device="meta"))]
        sample_batch = functools.partial(rollout.make_batch, np.zeros(16))
    else:
        is_continuous = module is sac_continuous
        obs = np.zeros(3) if is_continuous else np.zeros((4, 84, 84), np.uint8)
        agent = module.Agent(args, 3, 1) if is_continuous else module.Agent(args, make_obs_space(obs.shape), 2)
        storage = module.Storage(args, 3, 1) if is_continuous else module.Storage(args, obs)
        storage.add(module.Transition(obs, 0, np.float64(1), obs, False, False, {}, 1))
        sample_batch = functools.partial(storage.batch, np.zeros(2, int), np.ones(2, np.float64))
    with TensorRecorder() as recorder:
        batch = sample_batch()
        if module is a2c_atari:
            outputs = module.to_cpu(agent.update(batch), "meta")
        else:
            agent.get_action(batch.obs)
            outputs = module.run_update(agent.update, batch)
    assert recorder.transfers == [("meta", True), ("cpu", False)]  # only a blocking transfer synchronizes
    assert all(output.is_cpu for output in tree_leaves(outputs))
    assert recorder.devices == {"meta"}
    assert recorder.float_dtypes == {torch.float32}


@pytest.mark.parametrize("module", [sac_continuous, dqn_per, sac_discrete_perdp, a2c_atari])
def test_compiled_update_mutates_only_tensors_with_static_addresses(module, monkeypatch):
    """Inductor skips a CUDA graph that mutates any other input."""
    mutated_inputs = []

    def record_mutations(graph, *inputs):
        versions = [tensor._version for tensor in inputs]
        outputs = graph(*inputs)
        pairs = zip(inputs, versions, strict=True)
        mutated_inputs.extend(tensor for tensor, version in pairs if tensor._version > version)
        return outputs

    def compile_with_recording(method, *inputs):
        return torch.compile(method, backend=lambda graph, _: functools.partial(record_mutations, graph))(*inputs)

    monkeypatch.setattr(module, "call_compiled", compile_with_recording)
    if module is a2c_atari:
        agent = make_agent(module, 3, compile=True)
        module.run_update(agent.step_optimizer)
    elif module is sac_continuous:
        agent = make_agent(module, 18, 2, compile=True)
        module.run_update(agent.update, make_continuous_batch())
    else:
        agent = make_agent(module, make_obs_space((18,)), 3, compile=True)
        module.run_update(agent.update, make_discrete_batch(module))
    assert mutated_inputs
    for tensor in mutated_inputs:
        assert isinstance(tensor, nn.Parameter) or torch._dynamo.utils.get_static_address_type(tensor)


def test_packed_transfers_keep_values_shapes_and_dtypes():
    """cpu:0 takes the path of a GPU."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(200, size=(3, 1, 5)).astype(dtype).T for dtype in (bool, np.float32, np.uint8, np.int64)]
    expected = [torch.from_numpy(array) for array in arrays]
    torch.testing.assert_close(dqn_per.to_tensors(arrays, "cpu:0"), expected, rtol=0, atol=0)
    outputs = expected[1], {"count": torch.tensor(7), "loss": torch.tensor(0.1)}
    torch.testing.assert_close(dqn_per.to_cpu(outputs, "cpu:0"), outputs, rtol=0, atol=0)


def test_changed_global_and_replaced_function_take_effect_in_a_compiled_policy(monkeypatch):
    """Ahead-of-time compilation would drop these guards."""
    skip_if_torch_cannot_compile()
    agent = make_dqn_agent(compile=True, device="cpu")
    agent.q_network.normalize = dqn_per.identity
    obs = 10 * torch.randn(50, *agent.q_network.encoder[0].weight.shape[1:])
    actions = []
    for owner, name in (None, None), (agent.q_network, "normalize"), (dqn_per.F, "relu"):
        if owner:
            monkeypatch.setattr(owner, name, lambda x, inplace=False: -x)
        for _ in range(2):  # the second call skips the wrapper of torch.compile
            assert torch.equal(dqn_per.call_compiled(agent.get_action, obs), agent.get_action(obs))
        actions.append(tuple(agent.get_action(obs).tolist()))
    assert len(set(actions)) == 3
