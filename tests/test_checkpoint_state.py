"""State that users add to a script is restored whole, or the resume is refused by name."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import is_equal, load_checkpoint, read_files
from script_copies import ADD_LINE, RNG_LINE, ScriptCopy, append_code

SAC = "sac_continuous.py"
SLOTS_CLASS = {
    "class Replay:": "@dataclasses.dataclass(slots=True)\nclass Note:\n    owner: Any\n    count: int\nclass Replay:"
}


def resume(initialization, per_step, *edits):
    """Runs 30 steps, then resumes for 10 in a newly loaded script. Returns the parts."""
    edits = append_code(RNG_LINE, initialization), append_code(ADD_LINE, per_step), *edits
    ScriptCopy(SAC, *edits).run(30)
    return ScriptCopy(SAC, *edits).run(40)


def test_shared_references_are_kept():
    initialization = """
self.current = []
self.episodes = [self.current]
self.shared_with_agent = agent.counts = {}
self.critics = agent.critics
"""
    parts = resume(initialization, "self.current.append(transition.step)\nself.shared_with_agent[transition.step] = 1")
    replay = parts["replay"]
    assert replay.episodes[0] is replay.current and replay.current == list(range(1, 41))
    assert replay.shared_with_agent is parts["agent"].counts and len(replay.shared_with_agent) == 40
    assert replay.agent is parts["agent"] and replay.env is parts["env"] and replay.critics is parts["agent"].critics


def test_containers_classes_and_generators_are_restored():
    initialization = """
self.nested = defaultdict(lambda: defaultdict(list))
self.note = Note(self, 0)
self.generator = torch.Generator().manual_seed(5)
self.python_rng = random.Random(5)
self.samples = []
self.latest = deque(maxlen=35)
self.activation = F.relu
"""
    per_step = """
self.nested[transition.step % 2]["steps"].append(np.int64(transition.step))
self.note.count += 1
self.samples.append((torch.rand(1, generator=self.generator).item(), self.python_rng.random()))
self.latest.append(transition)
"""
    replay = resume(initialization, per_step, SLOTS_CLASS)["replay"]
    assert replay.nested[0]["steps"] == list(range(2, 41, 2)) and replay.nested[7]["new"] == []
    assert replay.note.owner is replay and replay.note.count == 40
    generator = torch.Generator().manual_seed(5)
    assert [sample for sample, _ in replay.samples] == [torch.rand(1, generator=generator).item() for _ in range(40)]
    assert len({sample for _, sample in replay.samples}) == 40
    assert [transition.step for transition in replay.latest] == list(range(6, 41))


def test_views_stay_attached_to_their_arrays():
    initialization = """
self.first_feature = storage.obs[:, 0]
self.reward_tensor = torch.from_numpy(storage.reward)
self.records = np.zeros(50, [("step", int), ("flag", bool)])
self.steps = self.records["step"]
self.ones = np.ones(2000)
"""
    per_step = """
self.steps[transition.step] = transition.step
self.ones[10:] = 0
if transition.step == 5:
    self.late = np.zeros((50, 20))
    self.late_view = self.late[::-1, 3]
if transition.step >= 5:
    self.late_view[transition.step] = 1
"""
    replay = resume(initialization, per_step)["replay"]
    assert np.array_equal(replay.first_feature, replay.storage.obs[:, 0]) and replay.first_feature[39] != 0
    assert np.array_equal(replay.reward_tensor, replay.storage.reward) and replay.reward_tensor[30:].any()
    assert replay.records["step"][:41].tolist() == list(range(41))
    assert replay.late.sum() == 36
    assert replay.ones.sum() == 10


def test_attribute_that_was_rebound_no_longer_shares_memory():
    per_step = "if transition.step == 5:\n    self.b = self.b + 1"
    replay = resume("self.a = self.b = np.zeros(100)", per_step)["replay"]
    assert (replay.a.sum(), replay.b.sum()) == (0, 100)


def test_module_and_optimizer_in_replay_are_restored():
    initialization = "self.model = nn.Linear(4, 1)\nself.optimizers = [optim.SGD(self.model.parameters(), 0.1, 0.9)]"
    per_step = """
self.optimizers[0].zero_grad()
self.model(torch.from_numpy(transition.obs)).square().backward()
self.optimizers[0].step()
"""
    resumed = resume(initialization, per_step)["replay"]
    script = ScriptCopy(SAC, append_code(RNG_LINE, initialization), append_code(ADD_LINE, per_step))
    assert torch.equal(resumed.model.weight, script.run(40, run_dir="whole")["replay"].model.weight)


def test_callable_instance_keeps_its_state():
    counter = "class Counter:\n    count = 0\n    def __call__(self):\n        self.count += 1\nclass Replay:"
    replay = resume(
        "self.counter = Counter()\nself.function = torch.tanh", "self.counter()", {"class Replay:": counter}
    )["replay"]
    assert replay.counter.count == 40 and replay.function is torch.tanh


def test_bound_method_of_a_container_is_refused():
    script = ScriptCopy(SAC, append_code(RNG_LINE, "self.items = []\nself.append = self.items.append"))
    assert "replay.append" in script.get_error(30)


def test_agent_of_another_class_is_refused():
    statement = "    agent = type('Other', (Agent,), {})(args, obs_dim, action_dim)"
    script = ScriptCopy(SAC, append_code("        for step in steps:\n", statement))
    assert "agent cannot be saved: its class changed from Agent" in script.get_error(30)


def test_unsavable_attribute_fails_before_the_run_directory_exists():
    script = ScriptCopy(SAC, append_code(RNG_LINE, "self.files = {'log': Path()}"))
    assert "replay.files.log, a PosixPath, cannot be saved" in script.get_error(400)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("line", "value", "step"),
    [
        (ADD_LINE, "iter([])", 1),
        (ADD_LINE, "nn.Linear(1, 1)", 1),
        (ADD_LINE, "torch.float32", 1),
        ('        """Receives td_error, the (B,) absolute TD errors of the update on batch."""\n', "lambda: 0", 21),
    ],
)
def test_unsavable_attribute_that_is_set_later_fails_by_the_first_update(line, value, step):
    message = ScriptCopy(SAC, append_code(line, f"self.late = {value}")).get_error(400)
    assert "replay.late" in message and f"Stopped at step {step};" in message


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"self.score": "self.returns"}, "replay.score was float64 of shape (300,), not absent"),
        (append_code(RNG_LINE, "self.extra = np.zeros(9)"), "it has no Replay.extra"),
        ({"= -action_dim": "= -action_dim / 2"}, "agent.target_entropy was -1, not -0.5"),
        ({"deque(maxlen=10)": "deque(maxlen=20)"}, "replay.is_prioritized was deque of length 10, not"),
        ({"[self.log_alpha],": "[self.log_alpha], eps=1e-4,"}, "agent.alpha_optimizer.0.eps was 1e-08, not 0.0001"),
        ({"optim.Adam(": "optim.AdamW("}, "agent.q_optimizer was Adam, not AdamW"),
        (
            {"obs_dim, hidden_size, 2 *": "obs_dim, hidden_size + 1, 2 *"},
            "agent.actor.net.0.weight was torch.float32 of shape (20, 4), not torch.float32 of shape (21, 4)",
        ),
        (
            {"        self.net = make_mlp(nn": "        self.extra = nn.Linear(1, 1)\n        self.net = make_mlp(nn"},
            "extra",
        ),
    ],
)
def test_edit_that_conflicts_with_the_checkpoint_is_refused_by_name(edit, expected):
    ScriptCopy("sac_isac.py").run(60)
    before = read_files("run")
    assert expected in ScriptCopy("sac_isac.py", edit).get_error(60)
    assert read_files("run") == before


def test_extension_is_refused_if_a_schedule_has_the_old_length():
    edit = append_code(RNG_LINE, "self.duration = args.total_timesteps")
    ScriptCopy(SAC, edit).run(30)
    assert "replay.duration was 30, not 40" in ScriptCopy(SAC, edit).get_error(40)


def test_flag_added_after_a_run_finished_is_not_recorded():
    ScriptCopy(SAC).run(30)
    before = read_files("run")
    ScriptCopy(SAC, {"    batch_size: int = 50": "    boost: float = 2.0\n    batch_size: int = 50"}).run(30)
    assert read_files("run")["args.json"] == before["args.json"] and not list(Path("run").glob("script_from*"))


def test_checkpoint_from_a_gpu_resumes_on_the_cpu(monkeypatch):
    script = ScriptCopy(SAC)
    script.run(40, run_dir="whole")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        script.run(30)
    assert b"cuda:0" in Path("run/checkpoint.pt").read_bytes()
    script.run(40)
    assert is_equal(script.load_parts(), script.load_parts("whole"))


class CreatesDirectory:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize(
    ("payload", "name"),
    [
        (pickle.dumps(CreatesDirectory()), "mkdir is not in ALLOWED_GLOBALS"),
        (pickle.dumps(Path), "Path is not in ALLOWED_GLOBALS"),
        (pickle.dumps(np.load), "numpy.load is not in ALLOWED_GLOBALS"),
        (b"PPath\n.", "the script has no class Path"),
        (b"Pwrite_file\n.", "the script has no class write_file"),
    ],
)
def test_checkpoint_that_names_a_foreign_definition_is_refused(payload, name):
    script = ScriptCopy(SAC)
    script.run(30)
    state = load_checkpoint("run")
    for part in state["parts"].values():
        part["pickle"] = torch.tensor(list(payload), dtype=torch.uint8)
    torch.save(state, "run/checkpoint.pt")
    assert name in script.get_error(40)
    with pytest.raises(pickle.UnpicklingError, match=name):
        script.load_parts()
    assert not Path("created").exists()
