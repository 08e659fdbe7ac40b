"""Trains another library with the settings of one of our runs, and prints its steps per second.

python tools/peers.py sb3|sbx|tianshou RUN_DIR/args.json WARMUP_STEPS TIMED_STEPS
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ale_py
import gymnasium as gym
import torch

gym.register_envs(ale_py)


def has_pixels(args: SimpleNamespace) -> bool:
    return "NoFrameskip" in args.env_id and args.env_kwargs.get("obs_type") != "ram"


def create_stable_baselines_trainer(peer: str, args: SimpleNamespace) -> Callable[[int], object]:
    """Stable-Baselines3, or SBX, which has the same interface on JAX."""
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
    from stable_baselines3.common.vec_env import VecFrameStack

    library = __import__("sbx" if peer == "sbx" else "stable_baselines3")
    settings: dict[str, Any] = {"learning_rate": args.learning_rate, "gamma": args.gamma, "device": args.device}
    if has_pixels(args):
        settings |= {
            "policy": "CnnPolicy",
            "env": VecFrameStack(make_atari_env(args.env_id, vars(args).get("num_envs", 1)), 4),
        }
    else:
        network = {"net_arch": [args.hidden_size] * 2}
        settings |= {"policy": "MlpPolicy", "env": gym.make(args.env_id, **args.env_kwargs), "policy_kwargs": network}
    if args.exp_name == "a2c_atari":
        optimizer = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
        losses = {"n_steps": args.num_steps, "ent_coef": args.ent_coef, "vf_coef": args.vf_coef}
        model = library.A2C(**settings, **losses, policy_kwargs=optimizer)
    else:
        settings |= {name: getattr(args, name) for name in ("buffer_size", "batch_size", "learning_starts", "tau")}
        if args.exp_name == "dqn_per":
            settings |= {"exploration_initial_eps": args.start_e, "exploration_final_eps": args.end_e}
            intervals = {"train_freq": args.train_frequency, "target_update_interval": args.target_network_frequency}
            model = library.DQN(**settings, **intervals)
        else:
            model = library.SAC(**settings, gradient_steps=args.updates_per_step)
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def create_tianshou_trainer(args: SimpleNamespace) -> Callable[[int], object]:
    """Discrete SAC on Atari with three separate Nature CNNs, and uniform replay."""
    from tianshou.algorithm.modelfree.discrete_sac import DiscreteSAC, DiscreteSACPolicy
    from tianshou.algorithm.modelfree.sac import AutoAlpha
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.env.atari.atari_network import DQNet
    from tianshou.env.atari.atari_wrapper import wrap_deepmind
    from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
    from tianshou.utils.torch_utils import policy_within_training_step

    env: Any = wrap_deepmind(gym.make(args.env_id))
    num_actions = int(env.action_space.n)
    adam = AdamOptimizerFactory(lr=args.learning_rate)
    encoders = [
        DQNet(4, 84, 84, num_actions, features_only=True, output_dim_added_layer=args.hidden_size) for _ in range(3)
    ]
    actor = DiscreteActor(preprocess_net=encoders[0], action_shape=num_actions, softmax_output=False)
    critic1, critic2 = (DiscreteCritic(preprocess_net=encoder, last_size=num_actions) for encoder in encoders[1:])
    policy = DiscreteSACPolicy(actor=actor, action_space=env.action_space)
    alpha = AutoAlpha(args.target_entropy_scale * math.log(num_actions), 0.0, adam)
    learner = DiscreteSAC(
        policy=policy, policy_optim=adam, critic=critic1, critic_optim=adam, critic2=critic2, alpha=alpha
    ).to(args.device)
    buffer = VectorReplayBuffer(args.buffer_size, 1, ignore_obs_next=True, save_only_last_obs=True, stack_num=4)
    collector: Any = Collector(learner, DummyVectorEnv([lambda: env]), buffer)
    collector.collect(n_step=args.learning_starts, random=True, reset_before_collect=True)

    def train(steps: int) -> None:
        with policy_within_training_step(policy):
            for _ in range(steps // args.train_frequency):
                collector.collect(n_step=args.train_frequency)
                learner.update(buffer, args.batch_size)

    return train


def main() -> None:
    peer, args_path, warmup_steps, steps = sys.argv[1:]
    args = SimpleNamespace(**json.loads(Path(args_path).read_bytes()))
    torch.set_num_threads(args.threads)
    os.environ["JAX_PLATFORMS"] = torch.device(args.device).type  # SBX ignores its own `device`
    train = create_tianshou_trainer(args) if peer == "tianshou" else create_stable_baselines_trainer(peer, args)
    train(int(warmup_steps))
    start_time = time.perf_counter()
    train(int(steps))
    print(int(steps) / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main()
