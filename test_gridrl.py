"""Tests for gridrl, in the order of the module's sections. In a map string, "/" separates rows."""

import ast
import base64
import contextlib
import copy
import csv
import doctest
import io
import itertools
import json
import os
import pickle
import pydoc
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import weakref
import zlib
from array import array
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from math import inf, nan
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from pytest import approx

import gridrl
from gridrl import (
    MDP,
    WORLDS,
    GridWorld,
    NoRouteError,
    Rooms,
    Run,
    World,
    check_optimality,
    evaluate,
    format_curves,
    format_policy,
    format_values,
    from_gymnasium,
    greedy_path,
    greedy_policy,
    is_optimal,
    play,
    policy_values,
    q_learning,
    rollout,
    sarsa,
    shortest_path,
    train_until_optimal,
    value_iteration,
)

# ==== Configuration and fixtures ==================================================================

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def write_map(tmp_path):
    """Return a function that writes a map file with CRLF newlines and returns its path."""

    def write_file(rows, encoding="utf-8", filename="map.txt"):
        path = tmp_path / filename
        path.write_bytes(rows.replace("/", "\r\n").encode(encoding))
        return path

    return write_file


# ==== Shared helpers ==============================================================================

LEARNERS = [q_learning, sarsa]
TRAINING_FUNCTIONS = [*LEARNERS, partial(train_until_optimal, sarsa)]
ACTION_OFFSETS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
ACTIONS = list(ACTION_OFFSETS)


def make_grid(rows, **options):
    return GridWorld.from_text(rows.replace("/", "\n"), **options)


def make_corridor(length, **options):
    return GridWorld((1, length), **options)


def make_reward_mdp(*rewards, state_count=1):
    """Return an MDP in which action i terminates with rewards[i], in every state."""
    row = [[(1, 0, reward, True)] for reward in rewards]
    return MDP([row] * state_count, 0)


def tabulate_grid(world):
    """Return a grid's transition model as {cell: {action: outcomes}}."""
    return {
        cell: {action: world.outcomes(cell, action) for action in ACTIONS}
        for cell in world.states()
    }


def make_constant_policy(action, world):
    return dict.fromkeys(world.states(), action)


def count_steps(path):
    return len(path) - 1


def get_state_values(Q):
    return {state: max(row.values()) for state, row in Q.items()}


def list_values_by_state(V):
    """Return the values of V in sorted state order, which is row-major on a grid."""
    return [V[state] for state in sorted(V)]


def flatten_q_table(Q):
    return {(state, action): value for state, row in Q.items() for action, value in row.items()}


def parse_cells(rows):
    """Return {cell: symbol} for a map string."""
    return {
        (row, column): symbol
        for row, line in enumerate(rows.split("/"))
        for column, symbol in enumerate(line)
    }


def get_neighbor(cell, action):
    row, column = cell
    row_offset, column_offset = ACTION_OFFSETS[action]
    return row + row_offset, column + column_offset


def compute_manhattan_distance(cell, other_cell):
    return sum(abs(a - b) for a, b in zip(cell, other_cell))


def compute_bfs_distance(rows):
    """Return the distance from S to G, or None if unreachable. An oracle independent of gridrl."""
    symbols = parse_cells(rows)
    visited = {cell for cell, symbol in symbols.items() if symbol == "S"}
    for distance in range(len(symbols)):
        if any(symbols[cell] == "G" for cell in visited):
            return distance
        neighbors = {get_neighbor(cell, action) for cell in visited for action in ACTIONS}
        visited |= {cell for cell in neighbors if symbols.get(cell) in (".", "G")}
    return None


def record_attempts(world, **options):
    """Return the settings of each attempt that is given to a learner that never reaches a goal."""
    attempts = []

    def stub_learner(env, **attempt):
        attempts.append(SimpleNamespace(**attempt))
        return {env.start: {"up": len(attempts), "down": -9}}, [0] * attempt["episodes"]

    with pytest.warns(RuntimeWarning, match="not optimal"):
        train_until_optimal(stub_learner, world, **options)
    return attempts


def unwrap_text(text):
    return " ".join(text.split())


def make_dense_table(rng, state_count, termination_probability=0):
    """Return a random MDP table with actions "a" and "b", each with three distinct successors."""

    def sample_outcomes():
        weights = [rng.randint(1, 9) for _ in range(3)]
        scale = (1 - Fraction(termination_probability)) / sum(weights)
        successors = rng.sample(range(state_count), 3)
        outcomes = [(w * scale, s, rng.randint(-5, 9), False) for w, s in zip(weights, successors)]
        return [*outcomes, (Fraction(termination_probability), 0, 0, True)]

    return {state: {action: sample_outcomes() for action in "ab"} for state in range(state_count)}


def run_python(*arguments, cwd=Path(gridrl.__file__).parent, stdin="", **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=60,
    )


def run_cli(*arguments):
    """Run the command line in process, and return its exit status, stdout and stderr."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        status = gridrl.main([str(argument) for argument in arguments])
    return status, stdout.getvalue(), stderr.getvalue()


def get_report(*arguments):
    """Return the stdout of a command that must succeed."""
    status, stdout, stderr = run_cli(*arguments)
    assert stderr == ""
    assert status == 0
    return stdout


# ==== Shared strategies ===========================================================================


def has_detour(rows):
    """Return True if the shortest path has at least 6 steps and exceeds the Manhattan distance."""
    cells_by_symbol = {symbol: cell for cell, symbol in parse_cells(rows).items()}
    manhattan_distance = compute_manhattan_distance(cells_by_symbol["S"], cells_by_symbol["G"])
    distance = compute_bfs_distance(rows)
    return distance is not None and distance >= max(6, manhattan_distance + 1)


def generate_maps(symbols="....##HC", predicate=bool):
    """Return a strategy for map strings that satisfy predicate.

    Each map is sampled from a seed, since Hypothesis's own choices put the goal next to the start.
    """

    def sample_map(seed):
        rng = random.Random(seed)
        while True:
            height = rng.randint(1, 6)
            width = rng.randint(2, 6)
            cells = ["S", "G", *rng.choices(symbols, k=height * width - 2)]
            rng.shuffle(cells)
            rows = "/".join(map("".join, itertools.batched(cells, width, strict=True)))
            if predicate(rows):
                return rows

    return st.integers().map(sample_map)


def generate_mazes(symbols="....##HC"):
    return generate_maps(symbols, has_detour)


# About half of the unfiltered maps are tiny, unsolvable or have no detour, so mazes are mixed in.
MAPS_AND_MAZES = generate_maps() | generate_mazes()
SEEDS = st.integers(0, 99)


# ==== Shared worlds and envs ======================================================================


class ScriptedEnv:
    """An env that starts in "s0", replays fixed transitions, and records the actions taken."""

    def __init__(self, *transitions, actions="ab", truncated=False):
        self.transitions = transitions
        self.actions = actions
        self.truncated = truncated
        self.actions_taken = []

    def reset(self):
        self.transition_iterator = itertools.cycle(self.transitions)
        return "s0"

    def step(self, action):
        self.actions_taken.append(action)
        return next(self.transition_iterator)


class FakeGymnasiumEnv:
    action_space = SimpleNamespace(start=3, n=2)

    def __init__(self, terminated=False, truncated=True, observation=0):
        self.terminated = terminated
        self.truncated = truncated
        self.observation = observation
        self.seeds = []

    def reset(self, seed=None):
        self.seeds.append(seed)
        return self.observation, {}

    def step(self, action):
        reward = "1"  # A reward only needs to support float().
        return self.observation, reward, self.terminated, self.truncated, {}


class KingMovesGrid(GridWorld):
    moves = ACTION_OFFSETS | {f"{a},{b}": (a, b) for a in (-1, 1) for b in (-1, 1)}


class TeleportGrid(GridWorld):
    """A grid in which a transition into (0, 1) is redirected to destination."""

    destination = (0, 4)

    def outcomes(self, state, action):
        return [
            (probability, self.destination if cell == (0, 1) else cell, reward, done)
            for probability, cell, reward, done in super().outcomes(state, action)
        ]


class LotteryWorld(World):
    """A one-step world with a start distribution, generator methods and zero probabilities."""

    start = {"high": 0.25, "low": 0.75, "unreachable_start": 0}
    states = "an attribute name that a subclass may reuse"

    def __init__(self):
        self.win_rewards = {"high": 8, "low": 4}

    def legal_actions(self, state):
        yield "bet"

    def outcomes(self, state, action):
        yield 0, "unreachable", 9, False
        yield 0.1, "win", self.win_rewards[state], True
        yield 0.9, "loss", 0, True


# ==== TD control ==================================================================================


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_applies_td_update(learner):
    initial_Q = {"s0": {"a": 4, "b": 0}, "s1": {"a": 2, "b": 10}}
    env = ScriptedEnv(("s1", 1, False))
    Q, rewards = learner(env, 1, alpha=0.25, gamma=0.9, epsilon=0, max_steps=1, Q=initial_Q)
    assert Q["s0"] == {"a": approx(4 + 0.25 * (1 + 0.9 * 10 - 4)), "b": 0}
    assert rewards == [1]
    assert initial_Q["s0"]["a"] == 4


@pytest.mark.parametrize("learner, expected", [(q_learning, 5.0), (sarsa, 1.4)])
def test_learner_target_uses_next_action_only_in_sarsa(learner, expected):
    for seed in range(50):
        env = ScriptedEnv(("s1", 1, False), ("terminal", 0, True))
        Q, _ = learner(env, 1, 0.5, 0.9, 1, seed=seed, Q={"s1": {"a": 2, "b": 10}})
        first_action, second_action = env.actions_taken
        if second_action == "a":
            break
    assert second_action == "a"
    assert Q["s0"][first_action] == approx(expected)


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_matches_replay_of_textbook_updates(learner):
    states = ["s0", "s1", "s1", "s0"]
    transitions = [("s1", 1, False), ("s1", -2, False), ("s0", 3, False), ("terminal", 5, True)]
    env = ScriptedEnv(*transitions)
    Q, rewards = learner(env, 30, 0.3, 0.8, 1, seed=1)
    expected_Q = {state: {"a": 0, "b": 0} for state in states}
    for step, action in enumerate(env.actions_taken):
        state = states[step % 4]
        next_state, reward, done = transitions[step % 4]
        if done:
            target = reward
        elif learner is sarsa:
            target = reward + 0.8 * expected_Q[next_state][env.actions_taken[step + 1]]
        else:
            target = reward + 0.8 * max(expected_Q[next_state].values())
        expected_Q[state][action] += 0.3 * (target - expected_Q[state][action])
    assert flatten_q_table(Q) == approx(flatten_q_table(expected_Q))
    assert rewards == [7] * 30


@pytest.mark.parametrize("learner, expected_actions", [(q_learning, "ab"), (sarsa, "aa")])
def test_learner_chooses_next_action_before_update_only_in_sarsa(learner, expected_actions):
    env = ScriptedEnv(("s0", -10, False))
    learner(env, 1, alpha=1, epsilon=0, max_steps=2, Q={"s0": {"a": 1, "b": 0}})
    assert "".join(env.actions_taken) == expected_actions


@pytest.mark.parametrize("learner", LEARNERS)
@given(rows=generate_mazes(), seed=SEEDS)
def test_learner_does_not_bootstrap_on_termination(learner, rows, seed):
    symbols = parse_cells(rows)
    # All initial Q-values are high, even in terminal cells, so bootstrapping would be detected.
    initial_Q = {cell: dict.fromkeys(ACTIONS, 1000) for cell in symbols}
    world = make_grid(rows, random_start=True)
    Q, _ = learner(world, episodes=1000, alpha=1, epsilon=1, Q=initial_Q, max_steps=3, seed=seed)
    terminal_rewards = {"G": 10, "H": -100}
    expected = {}
    for cell, action in itertools.product(world._get_start_distribution(), ACTIONS):
        symbol = symbols.get(get_neighbor(cell, action))
        if symbol in terminal_rewards:
            expected[cell, action] = terminal_rewards[symbol]
    assert expected
    assert {(cell, action): Q[cell][action] for cell, action in expected} == expected


@pytest.mark.parametrize("learner", LEARNERS)
@given(reward=st.integers(-9, 9), initial=st.integers(1, 9), env_truncates=st.booleans())
def test_learner_bootstraps_on_truncation(learner, reward, initial, env_truncates):
    env = ScriptedEnv(("s1", reward, env_truncates), actions="a", truncated=env_truncates)
    max_steps = 2 if env_truncates else 1
    Q, _ = learner(env, episodes=1, alpha=1, gamma=0.5, initial=initial, max_steps=max_steps)
    assert Q["s0"]["a"] == reward + 0.5 * initial
    assert env.actions_taken == ["a"]


@given(rows=generate_mazes(), seed=SEEDS)
def test_q_learning_converges_with_constant_epsilon(rows, seed):
    world = make_grid(rows)
    Q, _ = q_learning(world, episodes=1000, alpha=0.5, epsilon=0.2, seed=seed)
    assert count_steps(greedy_path(world, Q)) == compute_bfs_distance(rows)


# No hazards: while epsilon > 0, SARSA may correctly prefer a longer path that avoids them.
@given(rows=generate_mazes("....##"), seed=SEEDS)
def test_sarsa_converges_with_decaying_epsilon(rows, seed):
    def compute_epsilon(episode):
        return 50 / (100 + episode)

    world = make_grid(rows)
    Q, _ = sarsa(world, episodes=2000, alpha=0.1, epsilon=compute_epsilon, seed=seed)
    assert count_steps(greedy_path(world, Q)) == compute_bfs_distance(rows)


@pytest.mark.parametrize("learner", LEARNERS)
@given(rows=generate_mazes(), seed=SEEDS)
def test_learner_converges_with_optimistic_initialization(learner, rows, seed):
    world = make_grid(rows)
    Q, _ = learner(world, episodes=300, alpha=1, epsilon=0, initial=10.5, seed=seed)
    assert count_steps(greedy_path(world, Q)) == compute_bfs_distance(rows)


@pytest.mark.parametrize("learner, expected_return", [(q_learning, -50), (sarsa, -28)])
def test_learner_matches_published_cliff_walking_returns(learner, expected_return):
    runs = [learner(WORLDS["cliff"](), 500, alpha=0.5, seed=seed) for seed in range(10)]
    assert fmean(fmean(rewards[100:]) for _, rewards in runs) == approx(expected_return, abs=4)


def test_q_learning_and_value_iteration_match_published_rooms_table():
    published_Q = {
        0: {4: 400},
        1: {3: 320, 5: 500},
        2: {3: 320},
        3: {1: 400, 2: 256, 4: 400},
        4: {0: 320, 3: 320, 5: 500},
        5: {1: 400, 4: 400, 5: 500},
    }
    world = WORLDS["rooms"]()
    Q, _ = q_learning(world, 200, 1, 0.8, 1, max_steps=20, seed=0)
    assert flatten_q_table(Q) == approx(flatten_q_table(published_Q))
    assert flatten_q_table(value_iteration(world)) == approx(flatten_q_table(published_Q))


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "row, epsilon, expected_frequencies",
    [
        ((-3, -1, -2, -4), 0, (0, 1, 0, 0)),
        ((5, 1, 1, 1), 0, (1, 0, 0, 0)),
        ((1, 1, 2, 2), 0, (0, 0, 1 / 2, 1 / 2)),
        ((2, 1, 2, 2), 0, (1 / 3, 0, 1 / 3, 1 / 3)),
        ((0, 1, 0, 0), 0.4, (0.1, 0.7, 0.1, 0.1)),
    ],
)
def test_learner_is_epsilon_greedy_with_uniform_ties(learner, row, epsilon, expected_frequencies):
    env = ScriptedEnv(("s0", 0, False), actions=range(4))
    Q = {"s0": dict(enumerate(row))}
    learner(env, episodes=3000, alpha=0, epsilon=epsilon, max_steps=2, Q=Q, seed=0)
    frequencies = [env.actions_taken.count(action) / 6000 for action in range(4)]
    assert frequencies == approx(expected_frequencies, abs=0.02)


def test_run_choose_selects_negative_infinity_only_without_alternative():
    run = Run(GridWorld(), seed=0)
    assert {run.choose({"a": -inf, "b": 1, "c": -inf}, 0) for _ in range(20)} == {"b"}
    assert {run.choose({"a": -inf, "b": -inf}, 0) for _ in range(20)} == {"a", "b"}


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_calls_schedules_until_on_episode_returns_true(learner):
    epsilon_schedule = mock.Mock(return_value=0)
    Q, rewards = learner(
        ScriptedEnv(("terminal", 8, True), actions="a"),
        alpha=lambda episode: [0.5, 0.25, 0][episode],
        epsilon=epsilon_schedule,
        on_episode=lambda Q, rewards: len(rewards) == 3,
    )
    assert Q == {"s0": {"a": 5}}
    assert rewards == [8, 8, 8]
    assert epsilon_schedule.call_args_list == [mock.call(0), mock.call(1), mock.call(2)]


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_uses_documented_defaults(learner):
    assert learner(GridWorld(), seed=0) == learner(GridWorld(), 500, 0.1, 0.99, 0.1, seed=0)
    Q, rewards = learner(ScriptedEnv(("s0", 1, False), actions="a"), 1, alpha=1)
    assert flatten_q_table(Q) == {("s0", "a"): approx(100)}
    assert rewards == [10_000]


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_defaults_to_world_gamma(learner):
    Q, _ = learner(GridWorld(gamma=0.5), alpha=1, epsilon=0, initial=9)
    assert get_state_values(Q)[0, 0] == -1.625


def test_run_uses_documented_defaults():
    run = Run(GridWorld())
    assert next(run.episodes()) == (0.1, 0.1)
    assert run.row((0, 0))["up"] == 0
    assert run.max_steps == 10_000


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_fills_partial_row_with_initial_value(learner):
    Q, _ = learner(GridWorld(), 0, initial=3, Q={(0, 0): {"left": 0}})
    assert Q == {(0, 0): {"up": 3, "down": 3, "left": 0, "right": 3}}


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_seed_reproduces_run_without_using_global_rng(learner):
    world = GridWorld(slip=0.3, random_start=True)
    global_rng_state = random.getstate()
    result = learner(world, 30, seed=1)
    assert learner(world, 30, seed=1) == result
    assert learner(world, 30, seed=2) != result
    assert random.getstate() == global_rng_state


def test_q_learning_gives_env_a_different_seed():
    env_seeds = []
    env = ScriptedEnv(("terminal", 0, True))
    env.seed = env_seeds.append
    for seed in (1, 2):
        q_learning(env, 1, seed=seed)
    assert len({1, 2, *env_seeds}) == 4


def test_sarsa_is_independent_of_hash_seed():
    code = (
        "from gridrl import *; doors = ['ab', 'ac', 'ad', 'bd', 'ce', 'de'];"
        "print(sarsa(Rooms(map(tuple, doors), start='a', goal='e'), 20, seed=0))"
    )
    outputs = {run_python("-c", code, PYTHONHASHSEED=seed).stdout for seed in "123"}
    assert len(outputs) == 1
    assert outputs != {""}


# ==== Environments ================================================================================

ACTION_SEQUENCES = SEEDS.map(lambda seed: random.Random(seed).choices(ACTIONS, k=100))


def iter_transitions(rows, actions, **options):
    """Yield (cell, target_cell, target_symbol, step) for each action, resetting on termination."""
    world = make_grid(rows, **options)
    symbols = parse_cells(rows)
    world.seed(0)
    for action in actions:
        cell = world.state
        target_cell = get_neighbor(cell, action)
        next_cell, reward, done = world.step(action)
        yield cell, target_cell, symbols.get(target_cell, "edge"), (next_cell, reward, done)
        if done:
            world.reset()


def step_to_state(env, action):
    """Take one step, and return only the next state."""
    next_state, _, _ = env.step(action)
    return next_state


def sample_states(world, cycle_count=30):
    actions = ["down", "right", "up", "left"] * cycle_count
    return [step_to_state(world, action) for action in actions]


def copy_by_pickling(world):
    return pickle.loads(pickle.dumps(world))


COPY_FUNCTIONS = [copy.copy, copy.deepcopy, copy_by_pickling]


@dataclass(slots=True)
class SlottedChain(World):
    stride: int = 1
    state: int = 0
    start = 0
    actions = ("forward",)

    def outcomes(self, state, action):
        next_state = state + self.stride
        return [(1, next_state, 0, next_state >= 3)]


class PropertyChain(World):
    start = 0
    actions = ("forward",)
    stride = 1
    position = 0
    outcomes = SlottedChain.outcomes

    @property
    def state(self):
        return self.position

    @state.setter
    def state(self, state):
        self.position = state


@dataclass(slots=True)
class SlottedGrid(GridWorld):
    size: int
    slip: float

    def __post_init__(self):
        GridWorld.__init__(self, self.size, slip=self.slip)


@given(rows=generate_maps(), actions=ACTION_SEQUENCES)
def test_gridworld_step_into_edge_or_wall_is_self_transition(rows, actions):
    for cell, _, symbol, step in iter_transitions(rows, actions):
        if symbol in ("edge", "#"):
            assert step == (cell, -1, False)


@given(rows=generate_maps(), actions=ACTION_SEQUENCES)
def test_gridworld_step_onto_floor_moves_one_cell(rows, actions):
    for _, target_cell, symbol, step in iter_transitions(rows, actions):
        if symbol in (".", "S"):
            assert step == (target_cell, -1, False)


@given(
    rows=generate_maps(),
    actions=ACTION_SEQUENCES,
    slip=st.sampled_from([0, 0.5, 1]),
    wind=st.integers(-3, 3),
)
def test_gridworld_step_stays_on_free_cells_with_slip_and_wind(rows, actions, slip, wind):
    symbols = parse_cells(rows)
    width = len(rows.split("/")[0])
    for *_, (next_cell, _, done) in iter_transitions(rows, actions, slip=slip, wind=[wind] * width):
        assert symbols[next_cell] in ("GH" if done else ".S")


@given(rows=generate_maps(), actions=ACTION_SEQUENCES)
def test_gridworld_step_terminates_at_goal_and_hole_but_not_cliff(rows, actions):
    start = make_grid(rows).start
    for _, target_cell, symbol, step in iter_transitions(rows, actions):
        next_cell, _, _ = step
        expected_steps = {
            "G": (target_cell, 10, True),
            "H": (target_cell, -100, True),
            "C": (start, -100, False),
        }
        assert step == expected_steps.get(symbol, (next_cell, -1, False))


@given(rows=generate_mazes(), slip=st.sampled_from([0, 0.3]), seed=SEEDS, use_run=st.booleans())
def test_world_step_raises_after_termination_until_reset(rows, slip, seed, use_run):
    world = make_grid(rows, slip=slip)
    env = Run(world).env if use_run else world

    def run_episode():
        env.seed(seed)
        rng = random.Random(seed)
        start = env.reset()
        steps = []
        done = False
        while not done:
            next_state, reward, done = env.step(rng.choice(world.actions))
            steps.append((next_state, reward, done))
        for action in ACTIONS:
            with pytest.raises(ValueError, match="ended: call reset"):
                env.step(action)
        return start, steps

    start, steps = run_episode()
    assert run_episode() == (start, steps)
    assert parse_cells(rows)[start] == "S"


@pytest.mark.parametrize("slip", [0.3, 1])
@pytest.mark.parametrize("action", ACTIONS)
def test_gridworld_slip_is_split_equally_between_sides(slip, action):
    world = GridWorld(3, start=(1, 1), slip=slip)
    world.seed(0)
    frequencies = Counter()
    for _ in range(4000):
        world.reset()
        frequencies[step_to_state(world, action)] += 1 / 4000
    row_offset, column_offset = ACTION_OFFSETS[action]
    assert frequencies[1 + row_offset, 1 + column_offset] == approx(1 - slip, abs=0.03)
    assert frequencies[1 + column_offset, 1 + row_offset] == approx(slip / 2, abs=0.03)
    assert frequencies[1 - column_offset, 1 - row_offset] == approx(slip / 2, abs=0.03)


@pytest.mark.parametrize(
    "rows, wind, expected_cell",
    [
        ("G./.#/../S.", [9, 0], (2, 1)),
        ("G./../../S#", [2, 0], (1, 0)),
        ("S./../../G.", [-2, 0], (2, 1)),
        ("G./../../S.", [10**18, 0], (0, 1)),
    ],
)
def test_gridworld_wind_stops_at_wall_or_edge(rows, wind, expected_cell):
    assert step_to_state(make_grid(rows, wind=wind), "right") == expected_cell


@pytest.mark.parametrize(
    "cell, action, expected_cell",
    [((3, 8), "left", (2, 7)), ((6, 3), "down", (6, 3)), ((0, 6), "down", (0, 6))],
)
def test_gridworld_wind_matches_published_transitions(cell, action, expected_cell):
    assert step_to_state(WORLDS["windy"](start=cell), action) == expected_cell


def test_gridworld_mask_removes_blocked_actions_but_not_zero_offset():
    class WaitActionGrid(GridWorld):
        moves = ACTION_OFFSETS | {"wait": (0, 0)}

    assert WaitActionGrid.from_text("S#\n.G", mask=True).legal_actions((0, 0)) == ["down", "wait"]
    Q, _ = sarsa(GridWorld(mask=True), 1)
    assert list(Q[0, 0]) == ["down", "right"]


def test_gridworld_cell_reward_applies_on_entry_but_not_self_transition():
    cell_rewards = {(0, 0): 1, (0, 2): 2, (0, 3): 3, (1, 1): 4}
    world = make_grid("CS.H/.G..", rewards=cell_rewards, terminal=False)
    actions = ["left", "down", "down", "up", "right", "up", "right"]
    assert [reward for _, reward, _ in map(world.step, actions)] == [1, 4, -1, -1, 2, -1, 3]


@pytest.mark.parametrize(
    "rows, options, expected_columns",
    [("S.G.H./C#####", {}, {0, 1, 3}), ("S.#.", {"goal": ()}, {0, 1, 3}), ("S#G", {}, {0})],
)
def test_gridworld_random_start_uses_free_cells_that_reach_goal(rows, options, expected_columns):
    world = make_grid(rows, random_start=True, **options)
    world.seed(0)
    assert {world.reset() for _ in range(99)} == {(0, column) for column in expected_columns}


def test_gridworld_cliff_leads_to_first_state_of_start_distribution():
    world = make_grid("C...G", start={(0, 2): 0.25, (0, 1): 0.75})
    assert evaluate(world, make_constant_policy("right", world), 1) == 0.25 * 9 + 0.75 * 8
    assert world.outcomes((0, 1), "left") == [(1, (0, 2), -100, False)]


def test_world_state_is_assignable():
    world = make_grid("S.G")
    world.state = (0, 1)
    assert str(world) == "S A G"
    assert world.step("right") == ((0, 2), 10, True)
    uninitialized_world = World()
    uninitialized_world.state = 7  # An __init__ may set state before it sets start.
    assert uninitialized_world.state == 7


def test_world_state_assignment_allows_step_after_termination():
    world = MDP([[[(1, 0, 0, True)]], [[(1, 0, 5, False)]]], 0)
    for state, expected_step in [(0, (0, 0, True)), (0, (0, 0, True)), (1, (0, 5, False))]:
        world.state = state
        assert world.step(0) == expected_step


@pytest.mark.parametrize("world_class", [SlottedChain, PropertyChain])
def test_world_step_updates_state_in_slot_or_property(world_class):
    world = world_class()
    assert [step_to_state(world, "forward") for _ in range(3)] == [1, 2, 3]
    assert world.state == 3


@pytest.mark.parametrize("copy_world", COPY_FUNCTIONS)
def test_world_copy_is_independent(copy_world):
    world = TeleportGrid.from_text("S.#...\n.....G")
    world.reset()
    clone = copy_world(world)
    clone.destination = (0, 3)
    assert step_to_state(clone, "right") == (0, 3)
    assert world.state == (0, 0)
    assert step_to_state(world, "right") == (0, 4)


@pytest.mark.parametrize("copy_world", COPY_FUNCTIONS)
def test_world_copy_duplicates_rng_state_only_if_seeded(copy_world):
    world = GridWorld(9, slip=0.5, terminal=False)
    sample_states(world)
    assert sample_states(copy_world(world)) != sample_states(copy_world(world))
    world.seed(0)
    clone_states = sample_states(copy_world(world))
    assert sample_states(copy_world(world)) == clone_states
    assert sample_states(world) == clone_states  # The copies did not advance the original's RNG.


@pytest.mark.parametrize("copy_world", COPY_FUNCTIONS)
def test_world_copy_preserves_slots(copy_world):
    terminated_world = SlottedChain(stride=5)
    terminated_world.step("forward")
    assert copy_world(terminated_world) == SlottedChain(stride=5, state=5)
    with pytest.raises(ValueError, match="ended"):
        copy_world(terminated_world).step("forward")
    clone = copy_world(SlottedGrid(3, slip=1))
    assert shortest_path(clone) == shortest_path(GridWorld(3))
    assert clone.slip == 1


def test_world_restores_seed_and_settings_pickled_by_version_6():
    world = Rooms.__new__(Rooms)
    attributes = {
        "_exits": {1: (2,), 2: (1, 3), 3: (2,)},
        "start": {1: 0.5, 2: 0.5},
        "goal": 3,
        "actions": (1, 2, 3),
        "terminal": True,
        "step_reward": 0.0,
        "goal_reward": 100.0,
        "gamma": 0.5,
        "_seeded": True,
        "_ended": True,
        "_random": random.Random(1),
    }
    world.__setstate__(attributes)  # as pickle.loads does
    with pytest.raises(ValueError, match="ended"):
        world.step(2)
    assert get_state_values(value_iteration(world)) == {1: 50, 2: 100}
    clone = copy.copy(world)
    assert [clone.reset() for _ in range(12)] == [1, 2, 2, 1, 1, 1, 2, 2, 1, 1, 2, 1]


def test_worlds_and_report_pickled_by_version_7_0_load_whole():
    encoded = """
        eNplU01rFEEQnWR3svnSiKgg5DCIkFlN4i5685CIwhwGUfSgILL0zvRuN/ZMD909rlkImkNihAYjlge9+A/yF/Qq6I/w
        LujJgwe1enazIDYM1Ef3q6pXb575b37WvOrYmb7iqRJg5yI07kklUngNzR3YhtDWNR9SiKfj2h7YupIDjY5tJFKUWY52
        zfp9SYSGMPbi6T14BbZhqFKE52BnuyUXhuM9O99TckjzlCcGwRE5noo9BzkgQgA6U85hUmCxCsjWHS6Uu7CDkIoOiEo1
        sKVtl8fL0cdR+56ubix36JNC8ISbjjZEmU7KtVG8Wxouc2CeXexcJ4b2peIJwlbzIRC2EG38GAO5eRu6LAqpDDwEdo7Y
        ecMU1dgW1m6WXetX4JhCYgQv8PGnt+68w0F4nkLTLmhDi86oX4g+jLHtgptmEt48Pw77fZJlBGG+fXbni61nRD+CF3YW
        Scx4jq3u20VF8lRmo8Ew1yCJmwo5t9NlgUylcoBs1wXtGbC+4n1mAK3TWI+kHZmLrQ4xIzaohpcQsrPMZxdYi61ZP5OP
        McgabJGt2plE8F4P3RV2yR5jZIjtHnXNmtZ3C8LsOgvZRXaGzVnf7Q8jswdlF1mu3bxxeyIethJ7bDXa+H54avg1OmRz
        IarDN6SLS3ZrdN9DCCcLiL1oc3lk7hsgWrNW7O1CBXziVmF4RgQ3W3dotaCJRBtylEJmZnBgjfu27w2jgaKmVHmAyssC
        5M7QIGytBq1mwHWw1m6hPWA8Yc5tt1tBlwo5CNzDMWDQbl2t/EKisraCVFId5NIE490g4H/YoweCqD7VBjvoYxOuAM//
        uQZ2CfVKE0Mdva5NFPT9P+78ssfH9SeZiVxO6rJ7lDwSgSPn7iR8rYoiOeFI3ewyuxJtPniKwL8PDP4pjs/nsP4XV9t/
        rQ==
    """
    grid, mdp, report = pickle.loads(zlib.decompress(base64.b64decode(encoded)))
    expected_grid = make_grid("S.G/#H.", slip=0.2, gamma=0.9, rewards={(0, 1): -2})
    assert vars(grid) == vars(expected_grid)
    assert value_iteration(grid) == value_iteration(expected_grid)
    assert value_iteration(mdp) == {0: {0: 7}}
    assert (report.optimal, report.optimal_return, report.nonterminating_states) == (False, 10, ())


def test_gridworld_pickled_by_version_6_fails_to_load():
    """Each such pickle refers to this class, so none can load with a setting lost."""
    with pytest.raises(AttributeError, match="_Fixed"):
        pickle.loads(b"cgridrl\n_Fixed\n.")


def test_world_cache_is_not_pickled_and_holds_no_strong_reference():
    world = GridWorld(30, slip=0.5, terminal=False, random_start=True)
    initial_size = len(pickle.dumps(world))
    world.reset()
    sample_states(world, 500)
    assert len(pickle.dumps(world)) < initial_size + 50
    world_reference = weakref.ref(world)
    del world
    assert world_reference() is None


def test_world_subclass_step_samples_from_outcomes():
    world = LotteryWorld()
    world.seed(0)
    counts = Counter((world.reset(), *world.step("bet")) for _ in range(3000))
    frequencies = {episode: count / 3000 for episode, count in counts.items()}
    expected_frequencies = {
        ("high", "win", 8, True): 0.025,
        ("high", "loss", 0, True): 0.225,
        ("low", "win", 4, True): 0.075,
        ("low", "loss", 0, True): 0.675,
    }
    assert frequencies == approx(expected_frequencies, abs=0.015)


class HashableDict(dict):
    def __hash__(self):
        return hash(frozenset(self.items()))


@pytest.mark.parametrize("state_class", [frozendict, HashableDict])
def test_world_start_may_be_hashable_mapping(state_class):
    class MappingWorld(World):
        start = state_class(x=0, key=1)
        actions = ("forward",)

        def outcomes(self, state, action):
            return [(1, state_class(state, x=state["x"] + 1), -1, state["x"] == 1)]

    world = MappingWorld()
    assert world.reset() == {"x": 0, "key": 1}
    assert evaluate(world, q_learning(world, 1)[0], gamma=1) == -2


def test_world_subclass_is_solved_from_outcomes():
    world = LotteryWorld()
    assert value_iteration(world) == {"high": {"bet": 0.8}, "low": {"bet": 0.4}}
    assert evaluate(world, {}) == approx(0.5)
    assert shortest_path(world) == ["high", "win"]
    assert greedy_path(world, {"high": "bet"}) == ["high", "loss"]


def test_world_subclass_mutation_affects_step_learning_and_evaluation():
    world = LotteryWorld()
    world.seed(0)
    for start, win_reward in [("high", 1), ("high", 2), ("low", 3)]:
        world.start = start
        world.win_rewards[start] = win_reward
        episodes = {(world.reset(), *world.step("bet")) for _ in range(99)}
        assert episodes == {(start, "win", win_reward, True), (start, "loss", 0, True)}
        _, rewards = q_learning(world, 99, seed=0)
        assert set(rewards) == {0, win_reward}
        assert evaluate(world, {}) == approx(win_reward / 10)


def test_gridworld_subclass_outcomes_override_applies_everywhere():
    world = TeleportGrid.from_text("S.#..G")
    Q, _ = train_until_optimal(sarsa, world, seed=0)
    assert shortest_path(world) == greedy_path(world, Q) == [(0, 0), (0, 4), (0, 5)]
    assert evaluate(world, Q) == get_state_values(value_iteration(world))[0, 0] == -1 + 0.99 * 10
    assert step_to_state(world, "right") == (0, 4)
    world.destination = (0, 3)
    assert world.reset() == (0, 0)
    assert step_to_state(world, "right") == (0, 3)


@pytest.mark.parametrize("method_name", ["step", "reset"])
def test_gridworld_subclass_overriding_step_or_reset_is_learnable_not_solvable(method_name):
    def call_base_method(*arguments):
        return getattr(World, method_name)(*arguments)

    subclass = type("Subclass", (GridWorld,), {method_name: call_base_method})
    # The caching simulator samples exactly the transitions that World.step does.
    for options in [{}, {"slip": 0.3, "random_start": True}]:
        assert q_learning(subclass(**options), seed=0) == q_learning(GridWorld(**options), seed=0)
    with pytest.raises(TypeError, match="override outcomes"):
        value_iteration(subclass())


# ==== Greedy policies and paths ===================================================================


class StickyGrid(GridWorld):
    """A grid in which each action is a self-transition with probability 0.7."""

    def outcomes(self, state, action):
        intended = [(0.3 * p, *step) for p, *step in super().outcomes(state, action)]
        return [(0.7, state, -1, False), *intended]


class DownwardDriftGrid(GridWorld):
    """A grid in which each action is replaced by "down" with probability 0.6."""

    def outcomes(self, state, action):
        drifted = [(0.6 * p, *step) for p, *step in super().outcomes(state, "down")]
        intended = [(0.4 * p, *step) for p, *step in super().outcomes(state, action)]
        return drifted + intended


def test_greedy_policy_breaks_ties_by_first_legal_action():
    Q = {(0, 0): {"up": -1, "left": 0, "down": 0}, "unknown": {}}
    assert greedy_policy(Q) == {(0, 0): "left"}
    assert not is_optimal(make_grid("S/G"), Q)
    assert is_optimal(make_grid("S/G", mask=True), Q)


@given(rows=generate_mazes(), slip=st.sampled_from([0, 0.2]))
def test_greedy_policy_is_interchangeable_with_its_q_table(rows, slip):
    world = make_grid(rows, slip=slip)
    Q, _ = q_learning(world, 20, max_steps=50, seed=0)
    for function in [evaluate, policy_values, is_optimal, partial(rollout, seed=0, max_steps=20)]:
        assert function(world, greedy_policy(Q)) == function(world, Q)


@pytest.mark.parametrize(
    "get_outcomes",
    [
        lambda s: [(0.1, s, -1, False), (0.9, s + 1, -1, s == 2)],
        lambda s: [(0, 3, 0, True), (1, s + 1, -1, s == 2)],
        lambda s: [(0.4, s, -1, False), (0.3, s + 1, -1, s == 2), (0.3, s + 1, -2, s == 2)],
    ],
)
def test_greedy_path_follows_most_probable_outcome(get_outcomes):
    world = MDP([[get_outcomes(state)] for state in range(3)], 0, goals=[3])
    assert shortest_path(world) == greedy_path(world, value_iteration(world)) == [0, 1, 2, 3]


def test_greedy_path_sums_probabilities_of_outcomes_with_same_next_state():
    outcomes = [(0.4, "s1", 5, True), (0.3, "s2", 1, True), (0.3, "s2", 2, True)]
    assert greedy_path(MDP([[outcomes]], 0), {0: 0}) == [0, "s2"]


def test_greedy_path_skips_more_probable_self_transition():
    world = MDP({"s0": {"a": [(0.4, "terminal", 1, True), (0.6, "s0", 0, False)]}}, "s0")
    assert shortest_path(world) == greedy_path(world, {"s0": "a"}) == ["s0", "terminal"]


def test_greedy_path_breaks_probability_ties_by_unvisited_state_then_reward():
    def make_uniform_row(*next_states):
        return [[(1 / 3, state, state == "goal", isinstance(state, str)) for state in next_states]]

    table = [
        make_uniform_row(0, "hole", 1),
        make_uniform_row(0, 2, "hole"),
        make_uniform_row("hole", 3, "goal"),
        make_uniform_row(0, 0, 0),
    ]
    assert greedy_path(MDP(table, 0), dict.fromkeys(range(4), 0)) == [0, 1, 2, "goal"]


@pytest.mark.parametrize("world_class", [GridWorld, TeleportGrid, StickyGrid, DownwardDriftGrid])
@pytest.mark.parametrize("slip", [0, 0.3, 1])
def test_greedy_path_on_grid_follows_intended_actions(world_class, slip):
    world = world_class.from_text("G\nS\n.\n.\n.\nC", slip=slip)
    expected_path = [(row, 0) for row in (4, 3, 2, 1, 0)]
    assert shortest_path(world, (4, 0)) == expected_path
    assert greedy_path(world, make_constant_policy("up", world), (4, 0)) == expected_path
    with pytest.raises(NoRouteError, match="loops"):
        greedy_path(world, make_constant_policy("left", world))
    assert world.slip == slip


@pytest.mark.parametrize(
    "world, policy, message",
    [
        (make_grid("S.G"), {}, "unvisited"),
        (make_grid("S.G"), {(0, 0): "right", (0, 1): "left"}, "loops"),
        (make_grid("HS.", goal=()), {(0, 1): "left"}, "hole"),
        (make_grid("CSG"), {(0, 1): "left"}, "cliff"),
    ],
)
def test_greedy_path_reports_failure_reason(world, policy, message):
    with pytest.raises(NoRouteError, match=message):
        greedy_path(world, policy)


def test_shortest_path_takes_improbable_outcome_unlike_greedy_path():
    table = {"s0": {"a": [(0.9, "failure", 0, True), (0.1, "success", 1, True)]}}
    assert shortest_path(MDP(table, "s0")) == ["s0", "success"]
    assert greedy_path(MDP(table, "s0"), {"s0": "a"}) == ["s0", "failure"]
    with pytest.raises(NoRouteError, match="hole"):
        greedy_path(MDP(table, "s0", goals=["success"]), {"s0": "a"})


@given(rows=generate_mazes("....#H"))
def test_shortest_path_of_tabulated_slippery_grid_matches_bfs_oracle(rows):
    world = make_grid(rows, slip=2 / 3)
    for goals in [(), world.goals]:
        path = shortest_path(MDP(tabulate_grid(world), world.start, goals=goals))
        assert count_steps(path) == compute_bfs_distance(rows)
        assert parse_cells(rows)[path[-1]] == "G"


def test_shortest_path_without_goals_ends_at_nearest_highest_reward_termination():
    table = [
        [[(1, "low", 1, True)], [(1, 1, 0, False)]],
        [[(1, "near_high", 2, True)], [(1, 2, 0, False)]],
        [[(1, "far_high", 2, True)], [(1, 0, 0, False)]],
    ]
    assert shortest_path(MDP(table, 0)) == [0, 1, "near_high"]
    assert greedy_path(MDP(table, 0), {0: 0}) == [0, "low"]
    assert shortest_path(MDP(table, 0, goals=["far_high"])) == [0, 1, 2, "far_high"]


def test_shortest_path_and_greedy_path_from_goal_have_no_steps():
    assert shortest_path(GridWorld(), (3, 3)) == greedy_path(GridWorld(), {}, (3, 3)) == [(3, 3)]


# ==== Dynamic programming =========================================================================


@st.composite
def generate_mdps(draw):
    """Draw a small MDP table with exact probabilities, and many zero rewards and cycles."""
    states = range(draw(st.integers(1, 4)))
    weighted_outcome = st.tuples(
        st.integers(1, 3),
        st.sampled_from(states),
        st.sampled_from([0, 0, 0, -1, -2, 1, 3]),
        st.sampled_from([False, False, True]),
    )
    weighted_outcomes = st.lists(weighted_outcome, min_size=1, max_size=draw(st.integers(1, 3)))
    table = {state: {action: draw(weighted_outcomes) for action in "ab"} for state in states}
    for row, action in itertools.product(table.values(), "ab"):
        total_weight = sum(weight for weight, *_ in row[action])
        row[action] = [(Fraction(weight, total_weight), *step) for weight, *step in row[action]]
    return table


def evaluate_policy_exactly(table, policy, gamma, epsilon):
    """Return each state's value by rational Gauss-Jordan elimination, independently of gridrl."""
    gamma = min(Fraction(gamma), 1 - Fraction(1, 10**30))
    epsilon = Fraction(epsilon)
    state_count = len(table)
    # The augmented matrix of (I - gamma * P) V = R.
    matrix = [[Fraction(column == state) for column in range(state_count + 1)] for state in table]
    for state, action in itertools.product(table, "ab"):
        action_probability = epsilon / 2 + (1 - epsilon) * (action == policy[state])
        for probability, next_state, reward, done in table[state][action]:
            matrix[state][-1] += action_probability * probability * reward
            if not done:
                matrix[state][next_state] -= action_probability * probability * gamma
    for pivot, row in itertools.permutations(range(state_count), 2):
        factor = matrix[row][pivot] / matrix[pivot][pivot]
        matrix[row] = [x - factor * y for x, y in zip(matrix[row], matrix[pivot])]
    values = [float(matrix[state][-1] / matrix[state][state]) for state in table]
    return [value * inf if abs(value) > 1e15 else value for value in values]


@given(rows=MAPS_AND_MAZES)
def test_value_iteration_and_shortest_path_match_bfs_oracle(rows):
    world = make_grid(rows)
    distance = compute_bfs_distance(rows)
    if distance is None:
        with pytest.raises(NoRouteError, match="unreachable"):
            shortest_path(world)
        return
    path = shortest_path(world)
    Q = value_iteration(world, gamma=1)
    assert re.fullmatch(r"S\.*G", "".join(parse_cells(rows)[cell] for cell in path))
    assert all(compute_manhattan_distance(*cells) == 1 for cells in itertools.pairwise(path))
    assert count_steps(path) == count_steps(greedy_path(world, Q)) == distance
    assert get_state_values(Q)[world.start] == evaluate(world, Q, gamma=1) == 11 - distance


@given(
    table=generate_mdps(),
    gamma=st.sampled_from([0, 0.5, 0.99, 1, 1, 1]),
    epsilon=st.sampled_from([0, 0, 0, 0.25, 1]),
)
@settings(max_examples=150)
def test_value_iteration_matches_exhaustive_policy_search(table, gamma, epsilon):
    world = MDP(table, dict.fromkeys(table, 1 / len(table)), gamma=gamma)
    policies = itertools.product("ab", repeat=len(table))
    values_by_policy = [evaluate_policy_exactly(table, p, gamma, epsilon) for p in policies]
    optimal_V = [max(state_values) for state_values in zip(*values_by_policy)]
    try:
        Q = value_iteration(world, epsilon=epsilon)
    except ValueError as error:
        assert "unbounded" in str(error)
        assert gamma == 1
        assert inf in optimal_V
        return
    approx_value = partial(approx, rel=1e-6, abs=1e-8)
    greedy_V = evaluate_policy_exactly(table, greedy_policy(Q), gamma, epsilon)
    assert greedy_V == approx_value(optimal_V)
    assert policy_values(world, Q, epsilon=epsilon) == approx_value(dict(enumerate(optimal_V)))
    assert evaluate(world, Q, epsilon=epsilon) == approx_value(sum(optimal_V) / len(optimal_V))
    for (state, action), value in flatten_q_table(Q).items():
        expected = sum(
            probability * (reward + (0 if done else gamma * optimal_V[next_state]))
            for probability, next_state, reward, done in table[state][action]
        )
        assert value == approx_value(expected)
    if epsilon == 0:
        assert is_optimal(world, Q)


@given(
    rows=MAPS_AND_MAZES,
    slip=st.sampled_from([0, 0.2, 1]),
    gamma=st.sampled_from([0.5, 0.99, 1]),
    step_reward=st.sampled_from([-1, 0]),
    hazard_reward=st.sampled_from([-100, -1, 0]),
    random_start=st.booleans(),
)
def test_value_iteration_greedy_policy_attains_its_values_on_any_grid(rows, gamma, **options):
    world = make_grid(rows, **options)
    Q = value_iteration(world, gamma)
    assert Q.keys() == {cell for cell, symbol in parse_cells(rows).items() if symbol in "S."}
    assert policy_values(world, Q, gamma) == approx(get_state_values(Q), rel=1e-6, abs=1e-8)
    assert is_optimal(world, Q, gamma)


@pytest.mark.parametrize("gamma", [0.9, 0.999, 1])
def test_value_iteration_has_relative_error_below_1e_6(gamma):
    # In a corridor, each cell's value is a closed-form function of its successor's value.
    V = get_state_values(value_iteration(make_corridor(200, slip=0.1), gamma))
    expected = 11 / gamma
    for column in reversed(range(199)):
        expected = (-1 + 0.9 * gamma * expected) / (1 - 0.1 * gamma)
        assert V[0, column] == approx(expected, rel=1e-6)


def test_value_iteration_finds_optimal_epsilon_soft_cliff_policy():
    world = WORLDS["cliff"]()
    Q = value_iteration(world, epsilon=0.1)
    assert count_steps(greedy_path(world, Q)) == 15
    assert evaluate(world, Q, epsilon=0.1) == approx(-20.7077, abs=5e-5)


def test_value_iteration_matches_russell_and_norvig_values():
    rows = "...G/.#.H/S..."
    world = make_grid(rows, slip=0.2, step_reward=-0.04, goal_reward=1, hazard_reward=-1)
    V = get_state_values(value_iteration(world, gamma=1))
    published = [0.8516, 0.9078, 0.9578, 0.8016, 0.7003, 0.7453, 0.6953, 0.6514, 0.4279]
    assert list_values_by_state(V) == approx(published, abs=5e-5)


# ==== Policy rendering ============================================================================


@pytest.mark.parametrize(
    "rows, expected", [("SG", "S>  G"), ("GS", " G S<"), ("S/G", "Sv\n G"), ("G/S", " G\nS^")]
)
def test_format_policy_renders_actions_as_arrows(rows, expected):
    world = make_grid(rows)
    assert format_policy(world, value_iteration(world)) == expected


def test_format_policy_renders_custom_actions_as_digits_with_legend():
    world = KingMovesGrid(2)
    rendering, _, legend = format_policy(world, value_iteration(world)).rpartition("\n")
    assert rendering == "S4  v\n >  G"
    assert legend.endswith("4 is '1,1'")


def test_format_policy_renders_wall_even_if_path_crosses_it():
    class PassableWallGrid(GridWorld):
        def outcomes(self, state, action):
            return make_corridor(3).outcomes(state, action)

    world = PassableWallGrid.from_text("S#G")
    assert format_policy(world, value_iteration(world)) == "S>  #  G"


def test_format_policy_and_format_values_omit_illegal_actions():
    rooms = Rooms([(0, 1), (1, 2)], start=0, goal=2, step_reward=-1, goal_reward=-1)
    Q = [[0, -2, 0], [-3, 0, -1]]
    assert format_policy(rooms, Q) == "0: choose 1\n1: choose 2\nPath: 0 -> 1 -> 2"
    assert format_values(rooms, Q) == "0: 1=-2\n1: 0=-3  2=-1"
    world = make_grid(".SG", mask=True)
    Q = {(0, 0): {"up": 5}, (0, 1): {"up": 5, "right": 1}}
    assert format_policy(world, Q) == " . S>  G"
    assert format_values(world, Q) == "    . 1.00    G"


def test_format_policy_and_format_values_escape_room_names():
    world = Rooms([("a", "\x1b")], start="a", goal="\x1b")
    Q = value_iteration(world)
    assert format_policy(world, Q) == "'a': choose '\\x1b'\nPath: 'a' -> '\\x1b'"
    assert format_values(world, Q) == "'a': '\\x1b'=100"


@pytest.mark.parametrize("column_count", [26, 27, 41, 81])
def test_format_policy_fits_width_and_keeps_start_and_goal(column_count):
    world = GridWorld((4, column_count))
    Q = value_iteration(world)
    rendering = format_policy(world, Q)
    assert max(map(len, rendering.splitlines())) <= 80
    assert max(map(len, format_values(world, Q).splitlines())) <= 80
    assert rendering.count("S") == rendering.count("G") == 1
    assert ("one mark per" in rendering) == (column_count > 80)


# ==================================================================================================
# The reference ends here. The remaining sections test the implementation.
# ==================================================================================================


# ==== Policy evaluation ===========================================================================


class Example35Grid(GridWorld):
    """The gridworld of Sutton & Barto, Example 3.5."""

    gamma = 0.9

    def outcomes(self, state, action):
        if state == (0, 1):
            return [(1, (4, 1), 10, False)]
        if state == (0, 3):
            return [(1, (2, 3), 5, False)]
        [(_, next_state, _, _)] = super().outcomes(state, action)
        return [(1, next_state, -1 if next_state == state else 0, False)]


def make_bandit(*success_probabilities):
    return MDP([[[(p, 0, 1, True), (1 - p, 0, 0, True)] for p in success_probabilities]], 0)


def test_policy_values_matches_sutton_barto_figure_4_1():
    world = GridWorld(start=(1, 1), goal=[(0, 0), (3, 3)], goal_reward=-1)
    published = [-14, -20, -22, -14, -18, -20, -20, -20, -20, -18, -14, -22, -20, -14]
    assert list_values_by_state(policy_values(world, {}, gamma=1, epsilon=1)) == approx(published)


def test_policy_values_matches_sutton_barto_figures_3_2_and_3_5():
    world = Example35Grid(5, goal=(), step_reward=0)
    random_policy_values = """
         3.3  8.8  4.4  5.3  1.5
         1.5  3.0  2.3  1.9  0.5
         0.1  0.7  0.7  0.4 -0.4
        -1.0 -0.4 -0.4 -0.6 -1.2
        -1.9 -1.3 -1.2 -1.4 -2.0
    """
    optimal_values = """
        22.0 24.4 22.0 19.4 17.5
        19.8 22.0 19.8 17.8 16.0
        17.8 19.8 17.8 16.0 14.4
        16.0 17.8 16.0 14.4 13.0
        14.4 16.0 14.4 13.0 11.7
    """
    for epsilon, published in [(1, random_policy_values), (0, optimal_values)]:
        V = policy_values(world, value_iteration(world), epsilon=epsilon)
        assert [f"{value:.1f}" for value in list_values_by_state(V)] == published.split()


def test_evaluate_accepts_deterministic_policy_function():
    def choose_action(cell):
        row, _ = cell
        return "down" if row < 3 else "right"

    assert evaluate(GridWorld(), choose_action, gamma=1) == 5
    # None marks an unvisited state, which takes its first action.
    assert evaluate(make_grid("G/./S"), {(2, 0): "up"}.get, gamma=1) == 9


def test_evaluate_accepts_stochastic_policy_function():
    world = GridWorld()
    uniform_policy = make_constant_policy(dict.fromkeys(world.actions, 0.25), world)
    assert evaluate(world, uniform_policy.get) == approx(-32.68, abs=0.005)
    assert policy_values(world, uniform_policy.get) == approx(policy_values(world, {}, epsilon=1))
    world = make_reward_mdp(0, 8, 40)
    assert evaluate(world, lambda state: {0: 0.75, 1: 0.25, "illegal": 0}) == 2
    assert evaluate(world, lambda state: {0: 0.75, 1: 0.25}, epsilon=0.5) == approx((2 + 16) / 2)


def test_policy_values_accepts_probability_lists_and_treats_zero_row_as_unvisited():
    world = make_reward_mdp(4, 8, state_count=2)
    assert policy_values(world, lambda state: [[0.25, 0.75], [0, 0]][state]) == {0: 7, 1: 4}


@pytest.mark.parametrize("function", [evaluate, policy_values])
@pytest.mark.parametrize(
    "row",
    [
        (0.5, 0.25, 0.25),
        (0.34, 0.34, 0.34),
        (4 / 7, 2 / 7, 1 / 7),
        array("f", [0.33] * 3),
        *([round(1 / 3, decimals)] * 3 for decimals in range(2, 9)),
    ],
)
@pytest.mark.parametrize("other_row", [{"right": 1, "up": 0}, {"right": 0, "up": 0}])
def test_evaluate_rejects_table_only_if_all_rows_could_be_probabilities(function, row, other_row):
    world = make_corridor(3)
    Q = {(0, 1): other_row, (0, 0): dict(zip(["right", "up", "left"], row))}
    with pytest.raises(ValueError, match=r"greedy_policy\(Q\).*function .* Q\.get"):
        function(world, Q)
    expected = function(world, make_constant_policy("right", world))
    for unambiguous_row in [{"right": 2, "up": -1}, {"right": 0.9}]:
        assert function(world, Q | {(0, 1): unambiguous_row}) == expected


def test_evaluate_rejects_table_with_one_stochastic_row():
    world = make_reward_mdp(4, 8, state_count=2)
    for Q in ([[0.5, 0.5], [1, 0]], [[1, 0], [0.5, 0.5]]):
        with pytest.raises(ValueError, match="values or probabilities"):
            evaluate(world, Q)


@pytest.mark.parametrize(
    "row", [[0.25, 0.72], [0.25, 0.78], [0.25, 0.74991], [0.25, 0.74000001], [0.2, 0.79999812]]
)
def test_evaluate_reads_row_as_values_if_sum_is_outside_rounding_tolerance(row):
    assert evaluate(make_bandit(0.1, 0.5), [row]) == 0.5


@pytest.mark.parametrize("seed", range(5))
def test_evaluate_accepts_table_whose_row_sum_crosses_1_during_training(seed):
    world = make_bandit(0.4, 0.8)
    row_sums = []
    returns = []

    def record_evaluation(Q, rewards):
        row_sums.append(sum(Q[0].values()))
        returns.append(evaluate(world, Q))

    q_learning(world, seed=seed, on_episode=record_evaluation)
    assert any(abs(row_sum - 1) < 0.02 for row_sum in row_sums)
    assert returns[-1] == 0.8


def test_evaluate_accepts_optimal_table_whose_rows_sum_to_1():
    world = make_bandit(0.4, 0.6)
    assert evaluate(world, value_iteration(world)) == policy_values(world, [[0.4, 0.6]])[0] == 0.6
    with pytest.raises(ValueError, match="values or probabilities"):
        evaluate(world, [[0.6, 0.4]])
    world = MDP([[[(1, 0, 0.1, False)], [(1, 0, 0.3, False)]]], 0, gamma=0.5)  # Q* is [0.4, 0.6].
    assert evaluate(world, value_iteration(world), gamma=0) == 0.3
    world.gamma = 1  # Q* now diverges at the world's own gamma.
    assert evaluate(world, value_iteration(world, 0.5), gamma=0.5) == approx(0.6)
    with pytest.raises(ValueError, match="values or probabilities"):
        evaluate(world, [[0.5, 0.5]])


def test_evaluate_accepts_one_hot_rows_as_values_or_probabilities():
    Q = {(0, column): {"up": 0, "right": int(column < 2)} for column in range(3)}
    assert evaluate(make_corridor(3), Q) == evaluate(make_corridor(3), Q.get) == 8.9


# ==== Optimality check ============================================================================


def test_is_optimal_and_train_until_optimal_accept_rows_that_sum_to_1():
    world = make_reward_mdp(0.25, 0.75)
    assert is_optimal(world, value_iteration(world))
    with pytest.warns(RuntimeWarning, match="not optimal") as recorded_warnings:
        train_until_optimal(sarsa, world, episodes=0, Q={0: {0: 0.5, 1: 0.5}})
    assert len(recorded_warnings) == 1


def test_is_optimal_checks_every_start_only_in_deterministic_world():
    policy = make_constant_policy("right", make_corridor(5)) | {(0, 0): "left"}
    start_distribution = {(0, 2): 1 - 1e-12, (0, 0): 1e-12}
    assert is_optimal(make_grid("..S.G"), policy)
    assert not is_optimal(make_grid("..S.G", start=start_distribution), policy)
    assert is_optimal(make_grid("..S.G", start=start_distribution, slip=0.1), policy)


@pytest.mark.parametrize(
    "probability, base_reward, gap, expected",
    [
        (0.5, 5, 0.049, True),
        (0.5, 5, 0.051, False),
        (0.5, -5, 0.049, True),
        (0.5, -5, 0.051, False),
        (0.5, 0, 0.0099, True),
        (0.5, 0, 0.0101, False),
        (1, 0, 1e-6, False),
        (1, 0, 1e-12, True),
    ],
)
def test_is_optimal_applies_return_tolerance(probability, base_reward, gap, expected):
    def make_outcomes(reward):
        return [(probability, 1, reward + 10, True), (1 - probability, 1, reward - 10, True)]

    # The third action makes the random policy poor, so that only the return's tolerance decides.
    world = MDP([[make_outcomes(base_reward - loss) for loss in (0, gap, 100)]], 0)
    assert is_optimal(world, {0: 1}) == expected


def test_is_optimal_tolerance_is_finite_when_rewards_cancel_over_infinite_horizon():
    world = make_grid("S$..............G", legend={"$": "floor:1"}, gamma=1)
    assert is_optimal(world, value_iteration(world))
    assert not is_optimal(world, make_constant_policy("left", world))
    zero_mean_loop = [(0.5, 0, 1, False), (0.5, 0, -1, False)]
    row = [zero_mean_loop, [(1, 0, -1, False)], [(1, 0, -0.01, True)], [(1, 0, 0, True)]]
    world = MDP([row], 0, gamma=1)
    assert [is_optimal(world, {0: action}) for action in range(4)] == [True, False, False, True]


@pytest.mark.parametrize("gap, expected", [(0.049, True), (0.051, False)])
def test_is_optimal_tolerance_uses_largest_reward_if_absolute_return_diverges(gap, expected):
    zero_mean_loop = [(0.5, 0, 50, False), (0.5, 0, -50, False)]
    world = MDP([[zero_mean_loop, [(1, 0, -gap, True)], [(1, 0, -9, True)]]], 0, gamma=1)
    assert is_optimal(world, {0: 1}) == expected


@given(cell=st.sampled_from(GridWorld().states()), action=st.sampled_from(ACTIONS))
def test_is_optimal_allows_1_percent_gap_on_slippery_grid(cell, action):
    world = GridWorld(slip=0.2)
    policy = greedy_policy(value_iteration(world)) | {cell: action}
    assert is_optimal(world, policy) == (evaluate(world, policy) > 0.99 * 3.1604)


@pytest.mark.parametrize("goal_probability, expected", [(0.46, True), (0.44, False)])
def test_is_optimal_requires_90_percent_of_optimal_goal_probability(goal_probability, expected):
    row = [[(p, "goal", 1, True), (1 - p, "hole", 1, True)] for p in (0.5, goal_probability)]
    assert is_optimal(MDP([row], 0, goals=["goal"]), {0: 1}) == expected
    assert is_optimal(MDP([row], 0), {0: 1})


def test_is_optimal_rejects_detour_whose_return_rounds_to_optimal():
    world = GridWorld((2, 900), goal=(0, 899), gamma=0.96)
    policy = make_constant_policy("right", world)
    assert is_optimal(world, policy)
    assert not is_optimal(world, policy | {(0, 0): "down", (1, 1): "up"})


def test_is_optimal_checks_actions_after_non_terminal_goal():
    policy_leaving_goal = {2: 3, 3: 1, 1: 5, 5: 4, 4: 0, 0: 4}
    assert not is_optimal(WORLDS["rooms"](), policy_leaving_goal)
    assert is_optimal(WORLDS["rooms"](), policy_leaving_goal | {5: 5})


def test_is_optimal_rejects_deterministic_path_through_unvisited_state():
    policy = {(2, 0): "up"}
    assert evaluate(make_grid("G/./S"), policy, 1) == 9
    assert not is_optimal(make_grid("G/./S"), policy)
    # In a stochastic world, only the returns are compared.
    assert is_optimal(make_grid("G/./S", slip=0.1), policy)


def make_offset_mdp(seed, offset):
    """Return a random non-terminating MDP, with rewards from offset to offset + 1."""
    rng = random.Random(seed)

    def sample_outcomes():
        reward = offset + rng.random()
        return [(0.25, next_state, reward, False) for next_state in rng.sample(range(30), 4)]

    return MDP([[sample_outcomes() for _ in range(3)] for _ in range(30)], 0)


def make_noisy_bandit(*mean_rewards, **options):
    row = [[(0.5, 0, mean + noise, True) for noise in (-1, 1)] for mean in mean_rewards]
    return MDP([row], 0, **options)


@pytest.mark.parametrize("offset", [0, 100])
def test_is_optimal_rejects_random_policies_whatever_the_reward_offset(offset):
    world = make_offset_mdp(0, offset)
    rng = random.Random(0)
    assert not any(is_optimal(world, rng.choices(range(3), k=30)) for _ in range(40))
    assert is_optimal(world, value_iteration(world))


@given(seed=SEEDS, offset=st.sampled_from([-1000, -100, 100, 1000]))
def test_is_optimal_depends_on_lead_over_random_policy_after_adding_constant_reward(seed, offset):
    world = make_offset_mdp(seed, 0)
    rng = random.Random(seed)
    optimal_policy = greedy_policy(value_iteration(world))
    policy = optimal_policy | {state: rng.randrange(3) for state in rng.sample(range(30), 4)}
    random_return = evaluate(world, {}, epsilon=1)
    lead = evaluate(world, policy) - random_return
    optimal_lead = evaluate(world, optimal_policy) - random_return
    assert is_optimal(make_offset_mdp(seed, offset), policy) == (lead >= 0.9 * optimal_lead)


def test_is_optimal_rejects_never_replacing_machine_with_high_revenue():
    def make_row(wear):
        next_wears = wear, min(wear + 1, 9)
        run = [(0.5, next_wear, 1000 - wear, False) for next_wear in next_wears]
        return {"run": run, "replace": [(1, 0, 990, False)]}

    world = MDP([make_row(wear) for wear in range(10)], 0)
    for policy in {}, make_constant_policy("run", world):
        assert "lead over the uniformly random policy" in check_optimality(world, policy).reason
    assert is_optimal(world, value_iteration(world))


def test_is_optimal_rejects_leaving_distant_goal_that_is_not_declared():
    grid = GridWorld((2, 400), slip=0.2, gamma=0.99)
    world = MDP(tabulate_grid(grid), grid.start)
    assert not is_optimal(world, make_constant_policy("left", world))
    assert is_optimal(world, value_iteration(world))


def test_check_optimality_names_lead_criterion():
    world = make_noisy_bandit(1003, 1002.9, 1002.8, 997.3)  # The random policy's return is 1001.5.
    assert is_optimal(world, [1])
    assert check_optimality(world, [2]).reason.startswith(
        "the return from state 0 is 1002.8, which is 0.2 below the optimal 1003; its lead over the "
        "uniformly random policy is 1.3, which is below 90% of the optimal 1.5;"
    )


@given(seed=SEEDS, gamma=st.sampled_from([0.5, 0.99, 0.9999]), tolerance=st.sampled_from([None, 0]))
def test_is_optimal_accepts_any_policy_if_all_actions_are_equal(seed, gamma, tolerance):
    rng = random.Random(seed)
    table = make_dense_table(rng, state_count=12)
    V = [rng.uniform(1, 9) for _ in table]
    for state, action in itertools.product(table, "ab"):  # Each reward makes Q* equal to V.
        outcomes = table[state][action]
        table[state][action] = [(p, s, V[state] - gamma * V[s], False) for p, s, _, _ in outcomes]
    assert is_optimal(MDP(table, 0), rng.choices("ab", k=12), gamma, tolerance=tolerance)


@pytest.mark.parametrize("tolerance", [None, 0, 0.05, 1])
def test_is_optimal_handles_negative_infinite_returns_at_gamma_1(tolerance):
    def list_verdicts(*row):
        world = MDP([row, [[(1, 1, -1, False)]]], 0, gamma=1)
        return [is_optimal(world, [action, 0], tolerance=tolerance) for action in range(len(row))]

    trap = [(0.5, 1, 0, False), (0.5, 0, 0, True)]
    # The random policy's return is -inf, so any finite return has a lead over it.
    verdicts = list_verdicts([(1, 0, 100, True)], [(1, 0, 99.5, True)], trap)
    assert verdicts == [True, tolerance != 0, False]
    assert list_verdicts(trap, trap) == [True, True]  # The optimal return is -inf too.


@pytest.mark.parametrize(
    "means, tolerance, expected",
    [
        ((100, 95.1, -900), 0.05, True),
        ((100, 94.9, -900), 0.05, False),
        ((0, -0.0049, -900), 0.05, True),  # The expected absolute return is 1.
        ((0, -0.0051, -900), 0.05, False),
        ((100, 99.99999, -900), 0, True),
        ((100, 99.999, -900), 0, False),
        ((100, 99.8, 97.2), 0.1, False),  # The policy has 80% of the optimal lead.
        ((100, 99.8, 97.2), 0.21, True),
        ((100, 99.8), 1, False),
    ],
)
def test_is_optimal_applies_given_tolerance(means, tolerance, expected):
    world = make_noisy_bandit(*means)
    assert is_optimal(world, [1], tolerance=tolerance) == expected
    assert check_optimality(world, [1], tolerance=tolerance).optimal == expected


@pytest.mark.parametrize(
    "goal_probability, tolerance, expected",
    [(0.499, 0, False), (0.46, 0.001, True), (0.41, 0.1, False), (0.41, 0.2, True)],
)
def test_is_optimal_tolerance_sets_goal_ratio(goal_probability, tolerance, expected):
    row = [[(p, "goal", 1, True), (1 - p, "hole", 1, True)] for p in (0.5, goal_probability)]
    assert is_optimal(MDP([row], 0, goals=["goal"]), [1], tolerance=tolerance) == expected


def test_is_optimal_averages_deterministic_starts_only_with_positive_tolerance():
    world = make_grid("..S.G", start={(0, 2): 0.999, (0, 0): 0.001})
    policy = {(0, 2): "right", (0, 3): "right"}
    verdicts = [is_optimal(world, policy, tolerance=value) for value in (None, 0, 0.01, 0.05)]
    assert verdicts == [False, False, False, True]
    assert not is_optimal(make_reward_mdp(1001, 1000), [1], tolerance=0.05)  # Random is better.


# ==== Optimality report ===========================================================================


def compute_exact_regrets(table, policy, start, gamma):
    """Return {state: regret} by rational linear solves, independently of gridrl."""
    policies = itertools.product("ab", repeat=len(table))
    values_by_policy = [evaluate_policy_exactly(table, p, gamma, 0) for p in policies]
    optimal_V = [max(state_values) for state_values in zip(*values_by_policy)]
    regrets = {}
    for state in table:
        action_value = sum(
            probability * (reward + (0 if done else gamma * optimal_V[next_state]))
            for probability, next_state, reward, done in table[state][policy[state]]
        )
        # A state's occupancy is the return when each visit to it has reward 1.
        indicator_table = {
            s: {a: [(p, n, int(s == state), done) for p, n, _, done in row[a]] for a in row}
            for s, row in table.items()
        }
        occupancy = evaluate_policy_exactly(indicator_table, policy, gamma, 0)[start]
        regrets[state] = occupancy * (optimal_V[state] - action_value)
    return regrets


@given(seed=st.integers(), gamma=st.sampled_from([0.5, 0.9, 0.999, 1]))
def test_check_optimality_regrets_match_linear_solve(seed, gamma):
    rng = random.Random(seed)
    table = make_dense_table(rng, state_count=4, termination_probability=0.05 * (gamma == 1))
    policy = {state: rng.choice("ab") for state in table}
    world = MDP(table, 0, gamma=gamma)
    report = check_optimality(world, policy)
    regrets = {entry.state: entry.regret for entry in report.suboptimal_actions}
    expected = compute_exact_regrets(table, policy, 0, gamma)
    assert dict.fromkeys(table, 0) | regrets == approx(expected, rel=1e-3, abs=1e-6)
    assert list(regrets.values()) == sorted(regrets.values(), reverse=True)
    for state, action, optimal_action, regret in report.suboptimal_actions:
        assert action == policy[state] != optimal_action
        assert regret > 0


@given(
    rows=generate_mazes(),
    episodes=st.sampled_from([0, 5, 30]),
    slip=st.sampled_from([0, 0.2]),
    gamma=st.sampled_from([0.9, 0.999, 0.99999]),
    random_start=st.booleans(),
)
def test_check_optimality_regrets_sum_to_optimality_gap(rows, episodes, **options):
    world = make_grid(rows, **options)
    Q, _ = q_learning(world, episodes, max_steps=50, seed=0)
    report = check_optimality(world, Q)
    assert report.optimal is bool(report) is is_optimal(world, Q) is (report.reason == "")
    assert report.expected_return == approx(evaluate(world, Q))
    assert report.optimal_return == approx(evaluate(world, value_iteration(world)))
    total_regret = sum(entry.regret for entry in report.suboptimal_actions)
    assert total_regret == approx(report.optimal_return - report.expected_return, 0.01, 1e-5)


@pytest.mark.parametrize("gamma", [0.9, 0.99, 0.9999])
def test_check_optimality_regrets_sum_to_gap_on_large_slippery_grid(gamma):
    """At gamma 0.9 the elimination exceeds its budget, and sweeps compute the occupancy."""
    world = GridWorld(24, slip=0.2, gamma=gamma, random_start=True)
    rng = random.Random(0)
    report = check_optimality(world, {cell: rng.choice(ACTIONS) for cell in world.states()})
    total_regret = sum(entry.regret for entry in report.suboptimal_actions)
    assert total_regret == approx(report.optimal_return - report.expected_return, rel=1e-5)


def test_check_optimality_ranks_frequent_small_gap_above_rare_large_gap():
    branch = [(0.99, "common", 0, False), (0.01, "rare", 0, False)]
    table = {
        "s0": {"go": branch},
        "rare": {"good": [(1, 0, 50, True)], "bad": [(1, 0, 0, True)]},
        "common": {"good": [(1, 0, 1, True)], "bad": [(1, 0, 0, True)]},
        "unreachable": {"good": [(1, 0, 99, True)], "bad": [(1, 0, 0, True)]},
    }
    policy = dict.fromkeys(table, "bad") | {"s0": "go"}
    report = check_optimality(MDP(table, "s0"), policy, gamma=1)
    expected = (("common", "bad", "good", approx(0.99)), ("rare", "bad", "good", approx(0.5)))
    assert report.suboptimal_actions == expected
    assert "(tolerance 0.0149); the largest regret is in state 'common'" in report.reason


@pytest.mark.parametrize("slip", [0, 0.2])
def test_check_optimality_does_not_report_tied_actions(slip):
    world = GridWorld(12, slip=slip)
    mirrored_actions = {"up": "left", "left": "up", "down": "right", "right": "down"}
    policy = greedy_policy(value_iteration(world))
    mirrored_policy = {(c, r): mirrored_actions[action] for (r, c), action in policy.items()}
    assert mirrored_policy != policy
    report = check_optimality(world, mirrored_policy)
    assert report.suboptimal_actions == ()
    assert str(report).startswith("Optimal: ")


def test_check_optimality_names_unvisited_state():
    world = WORLDS["cliff"]()
    Q = value_iteration(world)
    del Q[3, 0]
    report = check_optimality(world, Q)
    assert "state (3, 0), which is unvisited" in report.reason
    assert report.suboptimal_actions == ()
    reason = check_optimality(make_grid("S.G", slip=0.1), {(0, 0): "right"}).reason
    assert reason.endswith("state (0, 1), which is unvisited")


@pytest.mark.parametrize(
    "row, description",
    [
        ([2.123456, 0.0], "0; there Q is {0: 2.123, 1: 0.0}"),
        ([0.0, 0.0], "0; there Q is {0: 0.0, 1: 0.0}"),
        ([2, 1], "0; there Q is {0: 2, 1: 1}"),
        ([5.0, nan], "0; there Q is {0: 5.0, 1: nan}"),
        ([nan, nan], "0, whose row is all NaN; there Q is {0: nan, 1: nan}"),
    ],
)
def test_check_optimality_compares_worst_row_with_optimal_row(row, description):
    reason = check_optimality(make_reward_mdp(1, 3, state_count=2), [row, [0, 1]]).reason
    assert reason.endswith(f"is in state {description}; Q* is {{0: 1.0, 1: 3.0}}")


def test_check_optimality_keeps_chosen_and_optimal_action_in_long_row():
    row = [0] * 20
    row[12] = 7
    *_, actual, optimal = check_optimality(make_reward_mdp(*range(20)), [row]).reason.split("; ")
    assert actual == "there Q is {0: 0, 1: 0, 2: 0, 3: 0, 4: 0, 5: 0, 12: 7, 19: 0, ...}"
    assert optimal.endswith("4: 4.0, 5: 5.0, 12: 12.0, 19: 19.0, ...}")


def test_check_optimality_shows_tie_that_prevents_termination():
    world = make_grid("SG", step_reward=0, gamma=1)
    reason = check_optimality(world, {(0, 0): dict.fromkeys(ACTIONS, 10.0)}).reason
    assert re.search("does not terminate from state .* there Q is {'up': 10.0, 'down': 10", reason)


def test_check_optimality_names_nonterminating_state_of_passing_policy():
    world = make_grid("S.G/#.#/#.#/#.#", slip=0.0001)
    report = check_optimality(world, value_iteration(world))
    assert report.nonterminating_states == ()
    assert "terminate" not in str(report)

    dead_end = [(1, 1), (2, 1), (3, 1)]
    report = check_optimality(world, value_iteration(world) | dict.fromkeys(dead_end, "down"))
    assert (report.optimal, report.reason) == (True, "")
    assert report.nonterminating_states == tuple(dead_end)
    assert ";\nthe policy does not terminate from state (1, 1).\n" in str(report)


def test_check_optimality_finds_dead_ends_of_tables_trained_until_optimal():
    aisles = ["." + "#.##" * 4 + "#.."] * 3
    rows = ["S" + "." * 19, *aisles, "." + "#" * 18 + ".", *aisles, "." * 19 + "G"]
    world = make_grid("/".join(rows), slip=0.1)
    tables = [train_until_optimal(q_learning, world, seed=seed)[0] for seed in range(5)]
    reports = [check_optimality(world, Q) for Q in tables]
    assert all(reports)
    assert any(report.nonterminating_states for report in reports)
    for Q, report in zip(tables, reports):
        assert bool(report.nonterminating_states) == (evaluate(world, Q, gamma=1) == -inf)


def test_check_optimality_gives_start_probability_that_scales_regret():
    world = make_grid("..G", start={(0, 0): 0.25, (0, 1): 0.75}, gamma=0.5)
    report = check_optimality(world, {(0, 0): "left", (0, 1): "right"})
    assert "state (0, 0) (start probability 0.25) is -2, which is 6 below" in report.reason
    assert "the mean return is 7 of 8.5" in report.reason
    assert report.suboptimal_actions == (((0, 0), "left", "right", approx(0.25 * 6)),)


def test_check_optimality_names_nontermination_when_no_action_has_a_gap():
    world = WORLDS["lake"](gamma=1)
    report = check_optimality(world, greedy_policy(value_iteration(world)) | {(0, 0): "up"})
    assert report.reason.endswith("the policy does not terminate from state (0, 0)")
    assert report.suboptimal_actions == ()
    assert (report.expected_return, report.optimal_return) == approx((0, 14 / 17))


def test_check_optimality_does_not_blame_nontermination_in_continuing_world():
    report = check_optimality(make_corridor(3, terminal=False), {(0, 0): "left"})
    assert report.reason.endswith("optimal 447.236; the largest regret is in state (0, 0)")
    assert report.nonterminating_states == ()


def test_check_optimality_bounds_regret_of_undiscounted_loop_from_below():
    report = check_optimality(make_grid("S.G", gamma=1), {(0, 0): "right", (0, 1): "left"})
    assert report.expected_return == -inf
    [entry] = report.suboptimal_actions
    assert entry.state == (0, 1)
    assert entry.regret > 1000
    assert str(report).endswith("these regrets are lower bounds.")


def test_check_optimality_report_is_frozen_and_prints_first_entries():
    report = check_optimality(GridWorld(slip=0.2, random_start=True), {})
    with pytest.raises(AttributeError):
        report.optimal = True
    assert "the return from the start distribution" in report.reason
    summary, table = str(report).split(".\n")
    assert unwrap_text(summary) == f"Not optimal: {report.reason}"
    _, *rows, footer = table.splitlines()
    assert [row[:6] for row in rows] == [repr(e.state) for e in report.suboptimal_actions[:5]]
    assert footer == "and 10 more in suboptimal_actions"


def test_is_optimal_does_not_compute_occupancy():
    with mock.patch.object(gridrl, "_compute_occupancy", return_value={}) as spy:
        assert not is_optimal(GridWorld(), {})
        assert spy.call_count == 0
        assert not check_optimality(GridWorld(), {})
        assert spy.call_count == 1


# ==== Training until optimal ======================================================================


def make_small_gap_bandits(state_count):
    """Return an MDP of one-step episodes whose two actions have means -0.1 and 0."""
    row = [[(p, "terminal", 1, True), (1 - p, "terminal", -1, True)] for p in (0.45, 0.5)]
    return MDP([row] * state_count, dict.fromkeys(range(state_count), 1 / state_count))


def make_zigzag(size, **options):
    """Return a grid whose walls leave one path, which crosses the full width repeatedly."""
    walls = [
        (row, column + (row % 4 == 3)) for row in range(1, size, 2) for column in range(size - 1)
    ]
    return GridWorld(size, walls=walls, **options)


def make_detour_table():
    """Return a Q-table that takes the three-step path in the map "SG/.."."""
    return {(0, 0): {"down": 1}, (1, 0): {"right": 1}, (1, 1): {"up": 1}}


def measure_episodes_to_optimal(learner, world, seed_count=3):
    """Return the mean episode count, which unlike elapsed time is machine-independent."""
    runs = [train_until_optimal(learner, world, seed=seed) for seed in range(seed_count)]
    return fmean(len(rewards) for _, rewards in runs)


@pytest.mark.parametrize("learner", LEARNERS)
@given(rows=generate_mazes(), mask=st.booleans(), random_start=st.booleans())
def test_train_until_optimal_finds_shortest_path(learner, rows, mask, random_start):
    world = make_grid(rows, mask=mask, random_start=random_start)
    Q, _ = train_until_optimal(learner, world, seed=0)
    assert count_steps(greedy_path(world, Q)) == compute_bfs_distance(rows)
    for start in {world.reset() for _ in range(5)}:
        assert count_steps(greedy_path(world, Q, start)) == count_steps(shortest_path(world, start))


def test_train_until_optimal_matches_published_king_moves_path_length():
    world = KingMovesGrid((7, 10), start=(3, 0), goal=(3, 7), wind=WORLDS["windy"]().wind)
    Q, _ = train_until_optimal(q_learning, world, seed=0)
    assert count_steps(shortest_path(world)) == count_steps(greedy_path(world, Q)) == 7


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "world",
    [
        WORLDS["lake"](),
        GridWorld(slip=0.2),
        GridWorld((2, 3), step_reward=0, gamma=1),
        make_grid("HS" + "." * 149 + "G"),
        make_grid("GS" + "." * 115 + "b", legend={"b": "goal:1000"}),
    ],
)
def test_train_until_optimal_is_reproducible_and_within_1_percent(learner, world):
    Q, rewards = train_until_optimal(learner, world, seed=0)
    assert evaluate(world, Q) == approx(evaluate(world, value_iteration(world)), rel=0.01)
    assert train_until_optimal(learner, world, seed=0) == (Q, rewards)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "world",
    [make_small_gap_bandits(10), WORLDS["cliff"](slip=2 / 3), make_corridor(300, terminal=False)],
)
def test_train_until_optimal_handles_short_episodes_hazards_and_distant_reward(learner, world):
    Q, _ = train_until_optimal(learner, world, seed=0)
    assert is_optimal(world, Q)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "world, max_episodes",
    [
        (GridWorld(15), 500),
        (GridWorld(10, random_start=True), 1200),
        (make_zigzag(13, slip=0.2), 650),
        (WORLDS["lake"](), 300),
        (GridWorld(step_reward=0, gamma=1, slip=0.1), 1300),
    ],
)
def test_train_until_optimal_converges_within_episode_bound(learner, world, max_episodes):
    assert measure_episodes_to_optimal(learner, world) <= max_episodes


def test_train_until_optimal_alternates_modes_after_greedy_first_attempt():
    attempts = record_attempts(make_grid("S.G", slip=0.1), episodes=10_000)
    first, high_epsilon, low_epsilon, next_high_epsilon, *_ = attempts
    assert first.epsilon == 0
    assert first.initial == approx(9.88, abs=0.01)
    assert first.Q is None
    assert [attempt.initial for attempt in attempts[1:5]] == [0, first.initial] * 2
    assert high_epsilon.epsilon(0) > low_epsilon.epsilon(0) > 0
    assert low_epsilon.epsilon(low_epsilon.episodes) == 0
    assert high_epsilon.alpha(0) > next_high_epsilon.alpha(0)
    assert high_epsilon.episodes < next_high_epsilon.episodes
    # Each mode resumes from its own last table, with every action raised to the row maximum.
    resumed_tables = [{(0, 0): {"up": value, "down": value}} for value in (1, 2, 3)]
    assert [attempt.Q for attempt in attempts[1:5]] == [None, *resumed_tables]


def test_train_until_optimal_starts_low_epsilon_attempts_afresh_in_deterministic_world():
    first, _, third, fourth, fifth, *_ = record_attempts(make_grid("S.G"), episodes=10_000)
    for attempt in first, third, fifth:
        assert (attempt.Q, attempt.epsilon, attempt.initial) == (None, 0, 10)
    assert first.alpha > third.alpha(0) == fourth.alpha(0) > fifth.alpha(0)
    assert fourth.Q is not None
    for rates in {"alpha": 0.01}, {"epsilon": 0.1}:
        _, _, third, *_ = record_attempts(make_grid("S.G"), episodes=10_000, **rates)
        assert third.Q is not None


def test_train_until_optimal_gives_fewer_episodes_to_mode_with_lower_return():
    episode_counts = []

    def stub_learner(env, episodes, initial, **options):
        episode_counts.append(episodes)
        is_low_epsilon = initial != 0
        return make_detour_table() if is_low_epsilon else {}, [0] * episodes

    with pytest.warns(RuntimeWarning):
        train_until_optimal(stub_learner, make_grid("SG/.."), episodes=9000)
    _, high_epsilon_count, low_epsilon_count, next_high_epsilon_count, *_ = episode_counts
    assert next_high_epsilon_count < high_epsilon_count < low_epsilon_count


def test_train_until_optimal_restarts_with_new_seeds_at_growing_intervals():
    attempts = record_attempts(make_grid("S.G", slip=0.1), seed=0)
    restart_indices = [index for index, attempt in enumerate(attempts) if attempt.epsilon == 0]
    assert len(restart_indices) > 2
    first, second, third, *_ = restart_indices
    assert third - second > second - first
    for index in restart_indices:
        assert attempts[index].Q is None
        assert attempts[index + 1].Q is None
    assert len({attempt.seed for attempt in attempts}) == len(attempts)


def test_train_until_optimal_escapes_suboptimal_path_by_restarting():
    """With seed 0, resuming from the first attempt still fails after 900,000 episodes."""
    walls = [(2, 4), (4, 0), (4, 3), (5, 1), (5, 5), (6, 2)]
    holes = [(3, 1), (3, 6), (4, 4)]
    world = GridWorld(7, walls=walls, holes=holes, slip=0.1)
    assert measure_episodes_to_optimal(q_learning, world, seed_count=1) < 100_000


def test_train_until_optimal_uses_fewer_episodes_per_attempt_without_termination():
    """Each non-terminating episode lasts max_steps, so fewer are needed."""
    _, terminating, *_ = record_attempts(make_corridor(9, terminal=True), episodes=5000)
    _, non_terminating, *_ = record_attempts(make_corridor(9, terminal=False), episodes=5000)
    assert non_terminating.episodes < terminating.episodes


def test_train_until_optimal_extends_first_attempt_in_deterministic_non_terminating_world():
    world = make_corridor(650, goal=(), rewards={(0, 649): 100}, step_reward=0, gamma=0.999)
    first, second, *_ = record_attempts(world, episodes=17_000)
    assert first.episodes - second.episodes == 4 * 650 * len(ACTIONS)
    first, second, *_ = record_attempts(make_corridor(50, terminal=False, slip=0.1), episodes=5000)
    assert first.episodes - second.episodes < 50 * len(ACTIONS)


def test_train_until_optimal_caps_default_budget_at_ten_million_episodes():
    attempts = record_attempts(make_corridor(2000, start=(0, 1998)))
    assert sum(attempt.episodes for attempt in attempts) == 10_000_000
    attempts = record_attempts(make_grid("S.G"))
    assert sum(attempt.episodes for attempt in attempts) < 1_000_000


def test_train_until_optimal_defaults_to_world_gamma():
    [attempt] = record_attempts(make_grid("S.G", gamma=0.5), episodes=1)
    assert attempt.gamma == 0.5


def test_train_until_optimal_passes_user_settings_to_every_attempt():
    options = {"alpha": 0.4, "epsilon": 0.2, "initial": 3, "max_steps": 7, "gamma": 0.8}
    attempts = record_attempts(make_grid("S.G"), episodes=5000, seed=1, **options)
    assert len(attempts) > 2
    assert all(options.items() <= vars(attempt).items() for attempt in attempts)
    assert len({attempt.seed for attempt in attempts}) == len(attempts)


@pytest.mark.parametrize("learner", LEARNERS)
def test_train_until_optimal_discards_stale_table_after_one_attempt(learner):
    def make_world(gap_width):
        walls = itertools.product((6, 7), range(2, 18 - gap_width))
        options = {"step_reward": 0, "goal_reward": 1, "gamma": 0.95}
        return GridWorld((12, 18), start=(10, 6), goal=(0, 17), walls=walls, **options)

    # The gap opens a shorter path, which the stale table's greedy policy never explores.
    stale_Q, _ = train_until_optimal(learner, make_world(gap_width=0), seed=0)
    world = make_world(gap_width=2)
    cold_start_Q, cold_start_rewards = train_until_optimal(learner, world, seed=0)
    warm_start_Q, warm_start_rewards = train_until_optimal(learner, world, seed=0, Q=stale_Q)
    first_attempt, *_ = record_attempts(world)
    assert warm_start_Q == cold_start_Q
    assert len(warm_start_rewards) - len(cold_start_rewards) == first_attempt.episodes


def test_train_until_optimal_resumes_from_nearly_optimal_table():
    world = GridWorld(15)
    initial_Q = value_iteration(world) | {(0, 0): dict.fromkeys(ACTIONS, 0)}
    _, rewards = train_until_optimal(sarsa, world, Q=initial_Q, seed=0)
    assert len(rewards) < measure_episodes_to_optimal(sarsa, world) / 4


@pytest.mark.parametrize("world", [GridWorld(5, slip=0.1), make_grid("S.G#.", gamma=1)])
def test_train_until_optimal_returns_copy_of_optimal_table_without_training(world):
    optimal_Q = value_iteration(world)
    single_action_Q = {state: {action: -9} for state, action in greedy_policy(optimal_Q).items()}
    for initial_Q in [optimal_Q, single_action_Q]:
        Q, rewards = train_until_optimal(sarsa, world, seed=0, Q=initial_Q, episodes=500)
        assert initial_Q == Q
        assert Q[0, 0] is not initial_Q[0, 0]
        assert rewards == []


def test_train_until_optimal_returns_initial_table_if_no_attempt_improves_it():
    world = GridWorld(5, slip=0.1)
    initial_Q = value_iteration(world) | {(1, 1): {"up": 0}}
    bad_settings = {"alpha": 1, "epsilon": 1}
    with pytest.warns(RuntimeWarning, match="the return from state"):
        Q, _ = train_until_optimal(sarsa, world, seed=0, Q=initial_Q, episodes=5, **bad_settings)
    assert initial_Q == Q


@pytest.mark.parametrize(
    "world, policy, message",
    [
        (make_grid("G/./S"), {(2, 0): "up"}, r"reaches state \(1, 0\), which is unvisited"),
        (make_grid("SG", gamma=0.5), {(0, 0): "left"}, "is -2, which is 12 below the optimal 10"),
        (make_corridor(300, gamma=0.9), {(0, 0): "left"}, "probability of reaching a goal"),
    ],
)
def test_train_until_optimal_warning_names_failure_reason(world, policy, message):
    Q = {state: {action: 1} for state, action in policy.items()}
    with pytest.warns(RuntimeWarning, match=message) as recorded_warnings:
        Q, _ = train_until_optimal(sarsa, world, episodes=0, Q=Q)
    [warning] = recorded_warnings
    assert str(warning.message).endswith(f" episodes: {check_optimality(world, Q).reason}")


def test_train_until_optimal_stops_at_given_tolerance():
    world = WORLDS["lake"]()
    episode_counts = []
    for tolerance in 0.3, 0:
        Q, rewards = train_until_optimal(q_learning, world, seed=0, tolerance=tolerance)
        assert is_optimal(world, Q, tolerance=tolerance)
        episode_counts.append(len(rewards))
    assert episode_counts[0] < episode_counts[1]


def test_train_until_optimal_raises_if_no_start_reaches_goal():
    rows = "S..#./.#.#./.#.#./...#G"
    disconnected_rooms = Rooms(["ab", "cd"], start="a", goal="d")
    for world in [make_grid(rows), make_grid(rows, slip=0.2), disconnected_rooms]:
        with pytest.raises(NoRouteError, match="unreachable"):
            train_until_optimal(q_learning, world)
    world = make_grid(rows, start={(0, 0): 0.5, (0, 4): 0.5})
    Q, _ = train_until_optimal(sarsa, world, seed=0)
    assert count_steps(greedy_path(world, Q, (0, 4))) == 3


def test_train_until_optimal_returns_best_attempt_when_budget_is_exhausted():
    tables = iter([{}, make_detour_table()])

    def stub_learner(env, episodes, **options):
        return next(tables, {}), [0] * episodes

    with pytest.warns(RuntimeWarning, match="is 8, .* optimal 10"):
        Q, rewards = train_until_optimal(stub_learner, make_grid("SG/.."), episodes=7000, gamma=1)
    assert make_detour_table() == Q
    assert len(rewards) == 7000


def test_train_until_optimal_with_all_settings_given_matches_learner():
    options = {"episodes": 3, "alpha": 0.3, "gamma": 0.9, "epsilon": 0.2, "initial": 0, "seed": 0}
    with pytest.warns(RuntimeWarning, match="3 episodes"):
        result = train_until_optimal(sarsa, GridWorld(9), max_steps=9, **options)
    assert result == sarsa(GridWorld(9), max_steps=9, **options)


@pytest.mark.parametrize("episode_count", [1, 2])
def test_train_until_optimal_stops_when_on_episode_returns_true(episode_count):
    def should_stop(Q, rewards):
        return len(rewards) == episode_count

    _, rewards = train_until_optimal(sarsa, GridWorld(9), on_episode=should_stop)
    assert len(rewards) == episode_count


# ==== Built-in worlds =============================================================================


@pytest.mark.parametrize(
    "name, path_length, start_value",
    [
        ("tutorial", 6, 4.608905),
        ("rooms", 3, 320),
        ("cliff", 13, -13),
        ("windy", 15, -15),
        ("obstacles", 11, 100 / 0.36 * 0.8**10),
        ("lake", 6, 0.5420259),
    ],
)
def test_worlds_match_published_path_length_and_value(name, path_length, start_value):
    world = WORLDS[name]()
    assert count_steps(shortest_path(world)) == path_length
    assert get_state_values(value_iteration(world))[world.start] == approx(start_value, abs=5e-7)


def test_rooms_solution_includes_unreachable_rooms():
    rooms = Rooms([(1, 2), (3, 4)], start=1, goal=2, step_reward=-2, gamma=0.5)
    assert get_state_values(value_iteration(rooms)) == {1: 100, 3: -4, 4: -4}


def test_rooms_rendering_marks_start_agent_and_goal():
    rooms = Rooms([(1, 2), (2, 3), (2, 4)], start=1, goal=3)
    rooms.step(2)
    assert str(rooms) == "S 1 opens to 2\nA 2 opens to 1, 3, 4\nG 3 opens to 2\n  4 opens to 2"


def test_mdp_solution_includes_unreachable_rows():
    one_third = 0.3333333  # Rounded, as in typed input or a float32.
    table = [[itertools.repeat((one_third, 0, 3, True), 3)], [[(1, 0, -4, False)]], []]
    Q = value_iteration(MDP(table, 0, gamma=1))
    assert get_state_values(Q) == approx({0: 3, 1: -1}, rel=1e-12)


@pytest.mark.parametrize("make_table", [list, tuple, iter, lambda rows: dict(enumerate(rows))])
@pytest.mark.parametrize("make_row", [list, tuple, iter])
def test_mdp_indexes_states_and_actions_of_any_iterable(make_table, make_row):
    row = make_row([[(1, 0, 0, True)], [(1, 0, 1, True)]])
    assert value_iteration(MDP(make_table([row]), 0)) == {0: {0: 0, 1: 1}}


# ==== Environment adapters and rollouts ===========================================================


class MutableWorld(World):
    start = "s0"
    actions = ("left", "right")
    terminating_action = "left"

    def outcomes(self, state, action):
        return [(1, state, -1, action == self.terminating_action)]


@pytest.mark.parametrize(
    "attributes", [{"actions": "a", "action_space": None}, {"legal_actions": lambda state: "a"}]
)
def test_q_learning_needs_only_reset_step_and_actions(attributes):
    env = SimpleNamespace(reset=lambda: 0, step=lambda action: (0, 1, True), **attributes)
    Q, _ = q_learning(env, episodes=1, alpha=1, initial=5)
    assert Q == {0: {"a": 1}}


@pytest.mark.parametrize(
    "attributes, message",
    [
        ({"actions": lambda: [0, 1]}, r"env\.actions.* collection of actions, got <function"),
        ({"actions": 4}, r"env\.actions.* collection of actions, got 4"),
        ({"legal_actions": lambda state: None}, "legal_actions.* got None in state 0"),
        ({"action_space": [0, 1]}, r"must have `actions`.* got action_space=\[0, 1\]"),
        ({}, "must have `actions`.* got neither"),
    ],
)
def test_q_learning_names_invalid_actions_of_env(attributes, message):
    env = SimpleNamespace(reset=lambda: 0, step=lambda action: (0, 1, True), **attributes)
    with pytest.raises(TypeError, match=message):
        q_learning(env)


@pytest.mark.parametrize(
    "step, message",
    [
        (("s0", False, -1), "done must be True or False, got -1"),
        (("s0", True, 0.5), "done must be True or False, got 0.5"),
        (
            ("s0", -1, True, {}),
            r"must return \(next_state, reward, done\), got \('s0', -1, True, {}",
        ),
    ],
)
def test_q_learning_rejects_malformed_step(step, message):
    with pytest.raises(ValueError, match=message):
        q_learning(ScriptedEnv(step))


@pytest.mark.parametrize("function", [q_learning, rollout])
@pytest.mark.parametrize("Q", [{}, {(0, 0): {"a": 1.0}}])
@pytest.mark.parametrize("start", [[0, 0], array("b", [0, 0]), (0, {"prob": 1})])
def test_env_start_state_must_be_hashable(function, Q, start):
    env = SimpleNamespace(actions="a", reset=lambda: start, step=lambda action: (0, 1, True))
    with pytest.raises(TypeError, match="hashable, such as tuples, got .* from_gymnasium"):
        function(env, Q=Q)


@pytest.mark.parametrize("train", TRAINING_FUNCTIONS)
def test_learner_rejects_on_episode_result_that_is_not_bool(train):
    file = io.StringIO()
    with pytest.raises(ValueError, match="on_episode's result .* None to continue.* got 3"):
        train(GridWorld(), on_episode=lambda Q, rewards: file.write("log"))
    assert len(train(GridWorld(), on_episode=lambda Q, rewards: 1)[1]) == 1


@pytest.mark.parametrize("reward, done", [(True, True), (1, 1), (True, 1.0)])
def test_q_learning_accepts_bool_reward_and_integer_done(reward, done):
    env = ScriptedEnv(("s0", False, 0), ("s0", 0, None), ("terminal", reward, done))
    assert q_learning(env, 1)[1] == [1]
    assert evaluate(MDP([[[(1, 1, False, 0)]], [[(1, 1, reward, done)]]], 0), {}, gamma=1) == 1


@pytest.mark.parametrize(
    "methods",
    [
        {"reset": lambda: 0},
        {"reset": lambda seed: 0},
        {"reset": lambda seed: (14, 10, False)},
        {"reset": lambda seed: (0, {}), "step": lambda action: (0, 1, True, {})},
    ],
)
def test_from_gymnasium_rejects_old_gym_api(methods):
    env = SimpleNamespace(action_space=SimpleNamespace(n=2, shape=()), **methods)
    with pytest.raises(TypeError, match="not the old Gym's"):
        q_learning(from_gymnasium(env))


def test_rollout_follows_table_in_any_env():
    env = ScriptedEnv(("s1", 1, False), ("terminal", 2, True))
    assert rollout(env, {"s0": {"b": -1}}) == [("s0", "b", 1), ("s1", "a", 2)]
    assert rollout(GridWorld(), {}, max_steps=2) == [((0, 0), "up", -1)] * 2


def test_rollout_seed_reproduces_trajectory():
    world = WORLDS["lake"]()
    Q = value_iteration(world)
    trajectory = rollout(world, Q, seed=1)
    assert rollout(world, Q, seed=1) == trajectory
    assert rollout(world, Q, seed=2) != trajectory


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "terminated, truncated, expected", [(True, False, 1), (True, True, 1), (False, True, 3)]
)
def test_from_gymnasium_bootstraps_only_if_not_terminated(learner, terminated, truncated, expected):
    env = from_gymnasium(FakeGymnasiumEnv(terminated, truncated))
    Q, _ = learner(env, 1, 1, 0.5, initial=4)
    assert list(Q[0]) == [3, 4]
    assert sorted(Q[0].values()) == [expected, 4]


def test_from_gymnasium_computes_action_range_without_overflow():
    class Int8(int):
        def __add__(self, other):
            return (int(self) + other + 128) % 256 - 128

    env = SimpleNamespace(action_space=SimpleNamespace(start=Int8(28), n=Int8(100)))
    assert from_gymnasium(env).actions == range(28, 128)


def test_from_gymnasium_converts_integer_arrays_and_dicts_to_tuples():
    env = from_gymnasium(FakeGymnasiumEnv(observation={"b": [[1], [2]], "a": (3, [4])}))
    expected = (("a", (3, (4,))), ("b", ((1,), (2,))))
    assert env.reset() == expected
    next_state, _, _ = env.step(3)
    assert next_state == expected


def test_from_gymnasium_seeds_only_first_reset_of_seeded_run():
    env = FakeGymnasiumEnv()
    q_learning(from_gymnasium(env), 3, seed=-5)
    q_learning(from_gymnasium(env), 1)
    first_seed, *later_seeds = env.seeds
    assert first_seed >= 0
    assert later_seeds == [None] * 3


# ==== Transition caching ==========================================================================


def test_run_env_terminates_on_transition_to_cached_state():
    env = Run(MDP([[[(1, 0, 0, False)], [(1, 0, 0, True)]]], 0)).env
    assert env.reset() == 0
    assert env.step(0) == (0, 0, False)
    assert env.step(1) == (0, 0, True)
    with pytest.raises(ValueError, match="reset"):
        env.step(0)


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_does_not_mutate_world_shared_between_threads(learner):
    world = make_corridor(1500, slip=0.01)
    for _ in range(1400):
        world.step("right")
    clone = pickle.loads(pickle.dumps(world))
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda seed: learner(world, episodes=5, seed=seed), range(3)))
    assert results == [learner(clone, episodes=5, seed=seed) for seed in range(3)]
    assert world.state == clone.state
    assert world.state != world.start


@pytest.mark.parametrize("train", TRAINING_FUNCTIONS)
@pytest.mark.parametrize(
    "name, value",
    [("terminating_action", "right"), ("start", "s1"), ("actions", ("left", "right", "up"))],
)
def test_learner_raises_if_world_is_mutated_during_run(train, name, value):
    world = MutableWorld()
    with pytest.raises(ValueError, match="changed during the run: train in stages.*Q="):
        train(world, seed=0, on_episode=lambda Q, rewards: setattr(world, name, value))


@pytest.mark.parametrize(
    "train", [q_learning, partial(train_until_optimal, sarsa, on_episode=lambda *_: False)]
)
def test_learner_does_not_treat_reordered_actions_as_mutation(train):
    rng = random.Random(0)
    world = MDP(tabulate_grid(make_grid("S.G")), (0, 0))
    world.legal_actions = lambda state: rng.sample(ACTIONS, 4)
    Q, _ = train(world, seed=0)
    assert is_optimal(world, Q)


@pytest.mark.parametrize("learner", [*LEARNERS, partial(train_until_optimal, sarsa, alpha=0)])
def test_learner_raises_if_world_is_mutated_temporarily(learner):
    world = make_reward_mdp(0, 1)  # At alpha 0, the first action stays greedy and suboptimal.

    def set_reward(Q, rewards):
        world.table[0][0] = [(1, 0, -5 if 100 <= len(rewards) < 200 else 0, True)]

    with pytest.raises(ValueError, match="changed during the run"):
        learner(world, episodes=500, seed=0, on_episode=set_reward)


def test_q_learning_adapts_to_world_mutated_between_runs():
    world = MutableWorld()
    initial_Q, _ = q_learning(world, seed=0)
    world.terminating_action = "right"
    Q, _ = q_learning(world, Q=initial_Q, seed=0)
    assert greedy_policy(Q) == {"s0": "right"}


def test_train_until_optimal_raises_if_unvisited_transition_is_mutated():
    """The run has not cached this transition, but the optimality check has."""
    world = make_reward_mdp(1, 0, 0)

    def increase_reward(Q, rewards):
        world.table[0][1] = [(1, 0, 5, True)]

    with pytest.raises(ValueError, match="changed during the run"):
        train_until_optimal(sarsa, world, Q={0: {0: 1, 1: 0, 2: 2}}, on_episode=increase_reward)


# ==== Transition models ===========================================================================


@pytest.mark.parametrize(
    "function", [q_learning, sarsa, value_iteration, partial(rollout, Q={}), partial(play, Q={})]
)
def test_world_outcomes_must_be_repeatable(function):
    rewards = itertools.count()
    world = LotteryWorld()
    world.outcomes = lambda state, action: [(1, 0, next(rewards), True)]
    with pytest.raises(ValueError, match="list the distribution.*step"):
        function(world)


@pytest.mark.parametrize("function", [q_learning, value_iteration, shortest_path])
def test_world_outcomes_must_not_swap_reward_and_done(function):
    world = LotteryWorld()
    world.outcomes = lambda state, action: [(1, state, False, -1)]
    with pytest.raises(ValueError, match="action 'bet': done must be True or False, got -1"):
        function(world)


@pytest.mark.parametrize("function", [q_learning, value_iteration, shortest_path])
@pytest.mark.parametrize("method_name", ["outcomes", "legal_actions"])
def test_world_exception_propagates_with_note(function, method_name):
    error = ValueError("a bug in the user's code")

    def raise_in_generator(*arguments):
        yield from ()
        raise error

    world = MutableWorld()
    setattr(world, method_name, raise_in_generator)
    with pytest.raises(ValueError) as exc_info:
        function(world)
    assert exc_info.value is error
    [note] = error.__notes__
    action_pattern = ", action '(left|right)'" if method_name == "outcomes" else ""
    assert re.fullmatch(f"in {method_name} for state 's0'{action_pattern}", note)


def test_env_and_policy_function_exceptions_propagate_with_note():
    env = SimpleNamespace(actions="a", reset=lambda: 0, step=lambda action: {}[action])
    with pytest.raises(KeyError, match="in env.step for action 'a'"):
        q_learning(env)
    with pytest.raises(KeyError, match=r"in the policy function for state \(0, 1\)"):
        evaluate(make_corridor(3), lambda cell: {(0, 0): "right"}[cell])


def test_value_iteration_and_shortest_path_enforce_state_limits(monkeypatch):
    class InfiniteChain(World):
        start = 0
        actions = ("forward",)
        goals = {-1}

        def outcomes(self, state, action):
            return [(1, state + 1, 0, False)]

    with pytest.raises(ValueError, match="300,000 states.*--exact"):
        value_iteration(GridWorld(2000))
    monkeypatch.setattr(gridrl, "MAX_STATES", 50)
    monkeypatch.setattr(gridrl, "MAX_CELLS", 60)
    assert len(value_iteration(make_corridor(51))) == 50
    for function, limit, last_state in [(value_iteration, 50, 50), (shortest_path, 60, 59)]:
        with pytest.raises(ValueError, match=f"limit is {limit} states.* reached is {last_state};"):
            function(InfiniteChain())


# ==== Solver acceleration =========================================================================


def count_sweeps(world):
    """Return value_iteration's sweep count. It gets the sweep order once per sweep."""
    original = gridrl._SweepAccelerator.get_sweep_order
    patch = mock.patch.object(
        gridrl._SweepAccelerator, "get_sweep_order", autospec=True, side_effect=original
    )
    with patch as spy:
        value_iteration(world)
    return spy.call_count


@given(
    rows=MAPS_AND_MAZES,
    slip=st.sampled_from([0, 0.3]),
    gamma=st.sampled_from([0.5, 0.9]),
    epsilon=st.sampled_from([0, 0.2]),
)
def test_value_iteration_matches_unaccelerated_sweeps(rows, slip, gamma, epsilon):
    world = make_grid(rows, slip=slip, gamma=gamma)
    with mock.patch.multiple(
        gridrl._SweepAccelerator,
        estimate_initial_value=lambda self: 0.0,
        get_sweep_order=lambda self, sweep_index: world.states(),
        is_stalled_by_rounding=lambda self, V: False,
        evaluate_greedy_policy=lambda self, V, Q, sweep_index: None,
    ):
        baseline_Q = value_iteration(world, epsilon=epsilon)
    Q = value_iteration(world, epsilon=epsilon)
    assert flatten_q_table(Q) == approx(flatten_q_table(baseline_Q), abs=1e-4)


def test_value_iteration_needs_few_sweeps_in_either_propagation_direction():
    assert count_sweeps(GridWorld(20)) == 2
    # The positive reward is at the opposite end from the goal.
    assert count_sweeps(make_corridor(300, rewards={(0, 1): 5})) <= 10


@given(seed=st.integers(), gamma=st.sampled_from([0.99, 0.9999, 1]), size=st.integers(4, 16))
@settings(max_examples=15)
def test_value_iteration_is_exact_on_dense_mdp_at_high_gamma(seed, gamma, size):
    termination_probability = Fraction(1, 1024) if gamma == 1 else 0
    table = make_dense_table(random.Random(seed), size, termination_probability)
    # A graph this small would otherwise be solved by elimination, and not by extrapolation.
    with mock.patch.object(gridrl, "_solve_by_elimination", return_value=False):
        Q = value_iteration(MDP(table, 0), gamma)
    V = evaluate_policy_exactly(table, greedy_policy(Q), gamma, 0)
    assert list_values_by_state(get_state_values(Q)) == approx(V, rel=1e-6)
    # No action improves on the greedy policy's exact values, so that policy is optimal.
    for (state, action), value in flatten_q_table(Q).items():
        expected = sum(
            p * (r + (not done) * gamma * V[s]) for p, s, r, done in table[state][action]
        )
        assert value == approx(expected, rel=1e-6)
        assert expected <= V[state] + 1e-9 * abs(V[state])


@pytest.mark.parametrize("gamma, termination_probability", [(0.99, 0), (0.9999, 0), (1, 0.001)])
def test_value_iteration_needs_few_sweeps_on_dense_mdp(gamma, termination_probability):
    table = make_dense_table(random.Random(0), 400, termination_probability)
    with mock.patch.object(gridrl, "_solve_by_elimination", return_value=False):
        assert count_sweeps(MDP(table, 0, gamma=gamma)) <= 50


def test_extrapolation_does_not_overshoot_state_that_converges_faster():
    """Two states decay toward 10 at different ratios. An overshoot can make the solver cycle."""
    equations = [(0, 0.1, [(0.99, 0)], 0.01), (1, 2.0, [(0.8, 1)], 0.2)]
    values = [-1e9, 0.0]
    gridrl._iterate_with_extrapolation(equations, values, sweep_count=10)
    slow_value, fast_value = values
    assert -1e9 * 0.99**10 < slow_value < 10
    assert fast_value == approx(10)


def test_elimination_leaves_values_unchanged_if_budget_is_exceeded():
    equations = [(0, 1.0, [(0.5, 1)], 0.5), (1, 4.0, [(0.5, 0)], 0.5)]
    values = [0.0, 0.0, 0.0]
    assert not gridrl._solve_by_elimination(equations, values, budget=2)
    assert values == [0, 0, 0]
    assert gridrl._solve_by_elimination(equations, values, budget=10)
    assert values == approx([4, 6, 0])


def test_value_iteration_raises_at_sweep_limit_with_valid_hint(monkeypatch):
    """The last reward propagates only a few states per sweep, so a chain can outlast any limit."""
    states = random.Random(0).sample(range(200), 200)
    table = {s: {"next": [(1, s + 1, 0, False)], "stop": [(1, s, 1, True)]} for s in states}
    table[200] = {"stop": [(1, 200, 100, True)]}
    assert value_iteration(MDP(table, 0), 0.999)[0]["next"] == approx(100 * 0.999**200)
    monkeypatch.setattr(gridrl, "_MAX_SWEEPS", 20)
    with pytest.raises(ValueError, match="do not converge at gamma 0.999; pass a lower gamma"):
        value_iteration(MDP(table, 0), 0.999)
    assert value_iteration(MDP(table, 0), 0.5)[0] == {"stop": 1, "next": 0.5}


def test_value_iteration_terminates_despite_rounding_error():
    zero_mean_outcomes = [(0.4, 0, 3, True), (0.6, 0, -2, False)]  # Not exactly 0 in floats.
    world = MDP([[[(1, 0, 0, True)], zero_mean_outcomes]], 0, gamma=1)
    assert value_iteration(world)[0] == approx({0: 0, 1: 0})


def test_value_iteration_continues_when_sweep_restores_earlier_values():
    """The third sweep's result equals the first's, but its Q-values come from lower values."""
    table = [
        [[(1, 0, 0, False)], [(1, 2, 0, False)]],
        [[(1, 1, 2, False)], [(1, 0, 1, False)]],
        [[(1, 0, 2, True)], [(1, 1, 0, False)]],
    ]
    assert value_iteration(MDP(table, 0, gamma=0.9))[0] == approx({0: 14.58, 1: 16.2})


def test_evaluate_and_value_iteration_are_accurate_over_long_horizons():
    # Choosing "up" in a corridor is a symmetric random walk: crossing n cells takes n(n+1) slips.
    expected = 11 - 300 * 301 / 0.1
    assert evaluate(make_corridor(301, slip=0.1), {}, gamma=1) == approx(expected, rel=1e-9)
    assert get_state_values(value_iteration(WORLDS["rooms"](), 0.999999))[5] == approx(1e8)


def test_evaluate_converges_on_random_graph():
    rng = random.Random(0)
    doors = [(room, rng.randrange(200)) for room in range(200) for _ in range(3)]
    world = Rooms(doors, start=0, goal=1, step_reward=-1, goal_reward=-2, terminal=False)
    assert -102 < evaluate(world, {}, epsilon=1) < -100


# ==== Tie-breaking ================================================================================


def test_value_iteration_reaches_goal_whose_discounted_reward_is_below_float_precision():
    world = make_corridor(5000)
    assert count_steps(greedy_path(world, value_iteration(world, 0.9))) == 4999
    world = MDP([[[(1, s, -1, False)], [(1, s + 1, -1, s == 99)]] for s in range(100)], 0)
    assert greedy_path(world, value_iteration(world, 0.5)) == list(range(101))
    world = make_grid("HS" + "." * 99 + "G", gamma=0.5)
    assert count_steps(greedy_path(world, value_iteration(world))) == 100


def test_value_iteration_breaks_ties_by_goal_probability():
    row = [[(p, 0, 0, False), (1 - p, 1, 0, True)] for p in (0.9, 0.1)]
    assert greedy_policy(value_iteration(MDP([row], 0, goals=[1]))) == {0: 1}


# ==== Undiscounted problems =======================================================================


@pytest.mark.parametrize("slip", [0, 0.2])
def test_value_iteration_confines_negative_infinity_to_disconnected_region(slip):
    V = get_state_values(value_iteration(make_grid("S..G#.../#####...", slip=slip), gamma=1))
    assert V[0, 0] == approx(11 - 3 / (1 - slip))
    assert V[0, 5] == -inf
    V = get_state_values(value_iteration(make_grid("SG#..", slip=slip), gamma=1, epsilon=1))
    assert V[0, 3] == -inf


def test_evaluate_returns_infinity_for_unbounded_return():
    def make_chain(first_reward, second_reward, loop_reward):
        table = [
            [[(1, 1, first_reward, False)]],
            [[(1, 2, second_reward, False)]],
            [[(1, 2, loop_reward, False)]],
        ]
        return MDP(table, 0)

    # Any positive probability of entering a non-terminating cycle makes the cost unbounded.
    world = make_grid("S.G/#.#", slip=1e-9)
    policy = make_constant_policy("right", world) | {(1, 1): "down"}
    assert evaluate(world, policy, gamma=1) == -inf
    assert evaluate(GridWorld(step_reward=1e-9), {}, gamma=1) == inf
    assert evaluate(make_chain(-1e6, 0, 1e-3), {}, gamma=1) == inf
    assert evaluate(make_chain(1e-3, 1e6, 0), {}, gamma=1) == approx(1e6 + 1e-3)


def test_value_iteration_and_evaluate_raise_instead_of_returning_nan():
    table = {state: {"stay": [(1, state, state, False)]} for state in (-2, 1)}
    table[0] = {"branch": [(0.5, -2, 0, False), (0.5, 1, 0, False)], "stop": [(1, 0, 0, True)]}
    for function in [value_iteration, partial(evaluate, Q={}), partial(policy_values, Q={})]:
        with pytest.raises(ValueError, match="gamma must be below 1"):
            function(MDP(table, 0), gamma=1)
    with pytest.raises(ValueError, match="gamma must be below 1"):
        value_iteration(MDP(table, {-2: 0.5, 1: 0.5}), gamma=1)


# ==== Graph search ================================================================================


@given(
    seed=st.integers(),
    world_class=st.sampled_from([GridWorld, KingMovesGrid]),
    wind_strength=st.sampled_from([0, -3, 3]),
)
@settings(max_examples=200)
def test_gridworld_layout_distance_matches_shortest_path(seed, world_class, wind_strength):
    """The layout distance determines the default gamma."""
    rng = random.Random(seed)
    cells = list(itertools.product(range(12), repeat=2))
    start, hole, first_goal, second_goal, *walls = rng.sample(cells, 34)
    goals = [first_goal, second_goal]
    wind = rng.choices([0, wind_strength], k=12)
    world = world_class(12, start=start, goal=goals, holes=[hole], walls=walls, wind=wind)
    with contextlib.suppress(NoRouteError):
        assert gridrl._compute_max_start_distance(world) == count_steps(shortest_path(world))


# ==== Grid construction ===========================================================================


def test_gridworld_size_is_integer_if_square():
    """A tutorial's own learner loops over range(world.size)."""
    assert GridWorld().size == 4
    assert GridWorld((3, 3)).size == 3
    assert make_grid("S.G").size == (1, 3)


@pytest.mark.parametrize(
    "world, gamma, hazard_reward",
    [
        (make_corridor(501), 0.99, -100),
        (GridWorld(1001), 0.9975, -400),
        (make_corridor(1001, start=(0, 999), random_start=True), 0.995, -200),
        (make_corridor(2001, start={(0, 1999): 0.5, (0, 1000): 0.5}), 0.995, -200),
        (GridWorld(gamma=0.9), 0.9, -10),
        (GridWorld(gamma=1), 1, -100),
    ],
)
def test_gridworld_default_gamma_and_hazard_reward_scale_with_path(world, gamma, hazard_reward):
    """Below gamma 1, hazard_reward is the return of -1 per step over an infinite horizon."""
    assert world.gamma == gamma
    assert world.hazard_reward == hazard_reward


@pytest.mark.parametrize(
    "attribute, parameter, value",
    [
        ("size", "size", 5),
        ("walls", "walls", [(1, 1)]),
        ("slip", "slip", 0.5),
        ("goals", "goal", {(1, 1)}),
    ],
)
def test_gridworld_setting_takes_effect_or_raises(attribute, parameter, value):
    subclass = type("Subclass", (GridWorld,), {attribute: value})
    assert subclass(**{parameter: value}).reset() == (0, 0)
    world = GridWorld()
    for error_type, function in [
        (TypeError, subclass),
        (AttributeError, partial(setattr, world, attribute, value)),
        (AttributeError, partial(setattr, world, "actions", value)),
    ]:
        with pytest.raises(error_type, match="argument|read-only"):
            function()


@pytest.mark.parametrize("name", ["terrain", "rewards"])
def test_gridworld_cell_mappings_are_immutable(name):
    mapping = getattr(GridWorld(rewards={(3, 3): 1}), name)
    with pytest.raises(TypeError, match="frozendict"):
        mapping[3, 3] = 0


# ==== Map parsing =================================================================================

DIGIT_LEGEND = {"0": "floor", "1": "wall", "2": "start", "3": "goal"}


@given(
    rows=generate_maps(),
    separator=st.sampled_from(["", " ", "  ", "\t", ",", ", ", ";"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", " \n"]),
    indent=st.sampled_from(["", "    ", "\t"]),
    prefix=st.sampled_from(["", "\ufeff", "\n\n"]),
    suffix=st.sampled_from(["", "\n", "\n\n \n", "\n,,,\n"]),
    encode=st.sampled_from([str, str.lower, lambda text: text.replace(".", "F"), '"{}"'.format]),
)
@settings(max_examples=120)
def test_from_text_ignores_formatting(rows, separator, newline, indent, prefix, suffix, encode):
    assume("." in rows)
    assume(separator or len(encode("S")) == 1)
    lines = [indent + separator.join(map(encode, row)) for row in rows.split("/")]
    world = GridWorld.from_text(prefix + newline.join(lines) + suffix)
    assert str(world) == "\n".join(" ".join(row) for row in rows.replace("S", "A").split("/"))


@given(
    rows=generate_maps("..#"),
    number_format=st.sampled_from(["{}.", "{}.0", "{:.18e}", "{:.0E}"]),
    separator=st.sampled_from(" ,"),
)
def test_from_text_accepts_any_number_format(rows, number_format, separator):
    assume("." in rows)
    lines = [
        separator.join(number_format.format(".#SG".index(symbol)) for symbol in row)
        for row in rows.split("/")
    ]
    assert str(make_grid("/".join(lines), legend=DIGIT_LEGEND)) == str(make_grid(rows))


@given(rows=generate_maps(), indent=st.sampled_from(["", "  "]))
def test_from_text_reads_spaces_as_floor_in_walled_map(rows, indent):
    border = "#" * (len(rows.split("/")[0]) + 2)
    lines = [border, *(f"#{row}#" for row in rows.split("/")), border]
    rows_with_spaces = "/".join(indent + line.replace(".", " ") for line in lines)
    assert str(make_grid(rows_with_spaces)) == str(make_grid("/".join(lines)))


@pytest.mark.parametrize(
    "rows, expected_rows",
    [
        ("   /S#G/", ".../S#G"),
        ("S//  G", "S../.../..G"),
        ('"S","." /".","G" ', "S./.G"),
        ("S / ./ G", "S./../.G"),
        ("S../..G/     ", "S../..G"),
        (",,/,S,./,,/,#,G,", "S./#G"),
        ("S,.,#/,,/#,#,G", "S.#/##G"),
        ("S,#//G,#", "S#/G#"),
    ],
)
def test_from_text_distinguishes_blank_floor_from_padding(rows, expected_rows):
    assert str(make_grid(rows)) == str(make_grid(expected_rows))


@pytest.mark.parametrize(
    "rows, options, path_length",
    [
        ("G...S.G", {}, 2),
        ("S.S.G", {"start": (0, 3)}, 1),
        ("S.G/.../.#.", {"walls": [(0, 1)]}, 4),
        ("SG..", {"goal": [0, 3]}, 3),
        ("%%%%/%P %/% .%/%%%%", {"legend": {"%": "wall", "P": "start", ".": "goal"}}, 2),
        ("S,G/,,,", {"legend": {",": "floor"}}, 2),
        ("S 255 G/0 0 0", {"legend": {"255": "wall", "0": "floor"}}, 4),
        ("type octile/height 2/width 3/map/.@./GS.", {"start": (0, 0), "goal": (0, 2)}, 4),
        ("S,,#/,,/#,,G", {"legend": {"": "floor"}}, 4),
        ("height 1/width 2/map/..//From a benchmark, 2012.", {"start": (0, 0), "goal": (0, 1)}, 1),
    ],
)
def test_from_text_applies_legends_headers_and_overrides(rows, options, path_length):
    assert count_steps(shortest_path(make_grid(rows, **options))) == path_length


def test_from_text_options_override_legend_rewards():
    legend = {"~": "floor:-5", "b": "goal: +2.5"}
    assert make_grid("S~b", legend=legend, rewards={(0, 1): 1}).rewards == {(0, 1): 1, (0, 2): 2.5}
    assert make_grid("Sb~", legend=legend, goal=(0, 2)).rewards == {(0, 2): -5}


@pytest.mark.parametrize(
    "rows, message",
    [
        ("0,1,2/0,0,0/2,0,3", "header"),
        ("0,2,0/1,1,0/2,0,3", "index"),
        ("[[2 0]/ [0 3]]", "bracket"),
        ("Level 1,,/2,0,0/0,0,3", "line 1 .* title"),
        ("2 0 0/0 0 3/made today", "line 3 .* title"),
        ('2,"0/0,3', "CSV"),
        (" //", "empty"),
        ("/S../.?G", "line 3, column 2: .* --legend"),
        ("S../.#/..G", "line 2 has 2"),
        ("S,.,./.,,G", "cell is empty"),
        ("S G", "floor or delimiters"),
        ("S# / # /G  ", "beside the map"),
        ("S\x1bG", r"^[ -~]*x1b[ -~]*$"),
        ("SSG", "2 starts"),
        ("S..", "no goal: mark one 'G'"),
        ("S,#,#/,,/#,#,G", "line 2, column 1: the cell is empty"),
        (",,/S,#,G", "line 1, column 1: the cell is empty"),
        (",S,#/,#,G", "line 1, column 1: the cell is empty"),
        ("height 1/width 1/map/././", "header has height 1"),
    ],
)
def test_from_text_rejects_ambiguous_or_malformed_map(rows, message):
    with pytest.raises(ValueError, match=message):
        make_grid(rows, legend=DIGIT_LEGEND)


def test_from_text_suggests_marker_only_if_format_has_one():
    """In a Moving AI map, S and G are passable terrain."""
    with pytest.raises(ValueError, match="0 starts: mark one 'S', or pass --start"):
        make_grid("..G")
    with pytest.raises(ValueError, match="0 starts: pass --start"):
        make_grid("height 1/width 2/map/SG")
    with pytest.raises(ValueError, match="no goal: pass --goal"):
        make_grid("height 1/width 2/map/SG", start=(0, 0))


@pytest.mark.parametrize(
    "fragment, repeat_count", [("#", 4_000_001), ("#\n", 4_000_001), ("#," * 2001 + "\n", 2001)]
)
def test_from_text_enforces_cell_limit(fragment, repeat_count):
    with pytest.raises(ValueError, match="limit is 4,000,000 cells"):
        GridWorld.from_text(fragment * repeat_count)


# ==== Q-table input ===============================================================================


class ChainWorld(World):
    """Four states and three actions, with no terminal-only state that an array could omit."""

    start = 0
    actions = range(3)

    def outcomes(self, state, action):
        return [(1, min(state + action, 3), -1, state == 3)]


class GymnasiumChainEnv:
    """ChainWorld with Gymnasium's interface."""

    action_space = SimpleNamespace(start=0, n=3)
    observation_space = SimpleNamespace(start=0, n=4)

    def __init__(self, encode_state=int):
        self.world = ChainWorld()
        self.encode_state = encode_state
        self.reset_count = 0

    def reset(self, seed=None):
        self.reset_count += 1
        return self.encode_state(self.world.reset()), {}

    def step(self, action):
        state, reward, done = self.world.step(action)
        return self.encode_state(state), reward, done, False, {}


class GamblerWorld(World):
    """The gambler's problem (Sutton & Barto, Example 4.3), with a target capital of 6."""

    start = 3
    gamma = 1

    def legal_actions(self, capital):
        # The terminal states, 0 and 6, raise KeyError.
        return {1: [1], 2: [1, 2], 3: [1, 2, 3], 4: [1, 2], 5: [1]}[capital]

    def outcomes(self, capital, bet):
        after_win = capital + bet
        after_loss = capital - bet
        reached_target = after_win == 6
        return [
            (0.4, after_win, reached_target, reached_target),
            (0.6, after_loss, 0, after_loss == 0),
        ]


def make_indexed_mdp(world):
    """Return a grid as an MDP whose states and actions are indices from 0, as in Gymnasium."""
    indices = {cell: index for index, cell in enumerate([*world.states(), *world.terrain])}

    def index_outcomes(outcomes):
        return [(probability, indices[cell], *rest) for probability, cell, *rest in outcomes]

    table = [list(map(index_outcomes, row.values())) for row in tabulate_grid(world).values()]
    return MDP(table, indices[world.start])


def resume_training(world, Q):
    return sarsa(world, 3, Q=Q, seed=0), train_until_optimal(sarsa, world, Q=Q, seed=0)


def get_greedy_policy(world, Q):
    """Adapt greedy_policy to the (world, Q) signature of the other consumers."""
    return greedy_policy(Q)


# Functions of (env, Q), grouped by the kind of Q that they accept.
POLICY_CONSUMERS = [
    evaluate,
    policy_values,
    is_optimal,
    check_optimality,
    greedy_path,
    format_policy,
    partial(rollout, seed=0),
    get_greedy_policy,
]
Q_TABLE_CONSUMERS = [*POLICY_CONSUMERS, format_values, resume_training]
# Functions of (env, Q), grouped by the kind of env that they accept.
ENV_CONSUMERS = [rollout, format_policy, format_values, lambda env, Q: sarsa(env, 0, Q=Q)]
SCORING_FUNCTIONS = [is_optimal, check_optimality, evaluate, policy_values]
WORLD_CONSUMERS = [*SCORING_FUNCTIONS, greedy_path, play, resume_training]

CHAIN_MDP = MDP([[ChainWorld().outcomes(s, a) for a in range(3)] for s in range(4)], 0)
CHAIN_ROW = [0, 1, 2]
CHAIN_Q = [CHAIN_ROW] * 4

# Asserted both present and absent, so that a reworded message fails the positive assertion.
ARRAY_HINT_PHRASE = "table of shape"


def iter_chain_consumers():
    """Yield each function that takes Q, bound to the chain as an MDP, a World and an adapter."""
    for env in [CHAIN_MDP, ChainWorld(), from_gymnasium(GymnasiumChainEnv())]:
        functions = ENV_CONSUMERS + WORLD_CONSUMERS if isinstance(env, World) else ENV_CONSUMERS
        for function in functions:
            yield partial(function, env)


@given(rows=generate_mazes(), slip=st.sampled_from([0, 0.001]))
@settings(max_examples=10)
def test_consumers_accept_lists_and_arrays_like_dicts(rows, slip):
    world = make_indexed_mdp(make_grid(rows, slip=slip))
    Q = dict(sorted(value_iteration(world).items()))
    list_rows = [list(row.values()) for row in Q.values()]
    array_rows = defaultdict(list, {state: array("d", row) for state, row in enumerate(list_rows)})
    tables = [list_rows, array_rows, list(Q.values()), Q | {1: list_rows[1]}]
    for function, table in itertools.product(Q_TABLE_CONSUMERS, tables):
        assert function(world, table) == function(world, Q)
    actions = list(greedy_policy(Q).values())
    for function, policy in itertools.product(POLICY_CONSUMERS, [actions, array("b", actions)]):
        assert function(world, policy) == function(world, Q)
    assert repr(rollout(world, array("d", actions), seed=0)) == repr(rollout(world, Q, seed=0))


@pytest.mark.parametrize("row", [[nan, -5, -9], [-9, -5, nan], [nan, -inf, nan], {0: nan, 1: -5}])
def test_consumers_ignore_nan_values(row):
    world = make_reward_mdp(1, 2, 0, state_count=2)
    Q = [row, [nan] * 3]
    assert greedy_policy(Q) == {0: 1}
    assert policy_values(world, Q) == {0: 2, 1: 1}
    assert "nan" not in format_values(world, Q)
    assert "nan" not in repr(train_until_optimal(sarsa, world, Q=Q))


@pytest.mark.parametrize("function", [*Q_TABLE_CONSUMERS, play])
def test_consumers_reject_string_values(function):
    world = WORLDS["cliff"]()
    optimal_Q = value_iteration(world)
    lines = [",".join(map(str, row.values())) for row in optimal_Q.values()]
    string_values = dict(zip(optimal_Q, csv.DictReader(lines, world.actions)))
    string_keys_and_values = {str(cell): row for cell, row in string_values.items()}
    one_string_row = optimal_Q | {(2, 5): string_values[2, 5]}
    for Q in [string_values, string_keys_and_values, one_string_row]:
        with pytest.raises(TypeError, match="values must be numbers.*'-"):
            function(world, Q)


@pytest.mark.parametrize(
    "function", [function for function in Q_TABLE_CONSUMERS if function is not get_greedy_policy]
)
def test_consumers_reject_action_indices_on_grid_and_learner_result_tuple(function):
    world = GridWorld()
    row = [0, 1, 0, 0]
    for Q, missing in [([row] * 16, "state"), (dict.fromkeys(world.states(), row), "action")]:
        with pytest.raises(ValueError, match=f"shares no {missing} with env"):
            function(world, Q)
    with pytest.raises(TypeError, match="Q, rewards = "):
        function(world, q_learning(world, 1))


@pytest.mark.parametrize(
    "Q, shape",
    [
        ([[2, 2], [2, 2]], (2, 2)),  # a policy reshaped as a grid
        ([[2]] * 4, (4, 1)),
        (list(map(list, zip(*CHAIN_Q))), (3, 4)),  # transposed
        ([[index, *row] for index, row in enumerate(CHAIN_Q)], (4, 4)),  # with a CSV index column
        ([[0, 1, 2], *CHAIN_Q], (5, 3)),  # with a CSV header row
        (CHAIN_Q[1:], (3, 3)),
        ([*CHAIN_Q[1:], [0, 1, 2, 3]], (4, 4)),
        ([array("d", [1, 2])] * 4, (4, 2)),
        ([{2: 1}] * 5, (5,)),
        ([[CHAIN_ROW] * 2] * 2, (2, 2, 3)),
        ([2] * 3, (3,)),
        (array("b", [2] * 5), (5,)),
        ([], (0,)),
    ],
)
def test_consumers_report_actual_and_expected_array_shape(Q, shape):
    for function in iter_chain_consumers():
        with pytest.raises(ValueError, match=rf"{re.escape(str(shape))}.*\(4, 3\).*\(4,\).*ravel"):
            function(Q)


@pytest.mark.parametrize("row", [[1, 2], [0, 0, 1, 2]])
def test_consumers_reject_dict_of_arrays_with_wrong_row_length(row):
    for function in iter_chain_consumers():
        function(dict.fromkeys([0, 2, 3], CHAIN_ROW))
        with pytest.raises(ValueError, match=rf"row at 0 has length {len(row)}.*\(4, 3\)"):
            function(dict.fromkeys([0, 2, 3], row))


@pytest.mark.parametrize(
    "Q", [json.loads(json.dumps(dict(enumerate(CHAIN_Q)))), {(0, 2): 1.0}, {4: CHAIN_ROW}]
)
def test_consumers_reject_dict_with_no_shared_state(Q):
    for function in iter_chain_consumers():
        with pytest.raises(ValueError, match=r"shares no state.*\{0: \{0: \.\.\.\}\}"):
            function(Q)


@pytest.mark.parametrize("function", ENV_CONSUMERS + WORLD_CONSUMERS)
@pytest.mark.parametrize(
    "Q, error_type, message",
    [
        ([[[0] * 4] * 4] * 4, ValueError, r"has shape \(4, 4, 4\)"),
        ({((0, 0), "up"): 1.0}, ValueError, "shares no state"),
        ([0.5] * 16, ValueError, "shares no state"),
        (SimpleNamespace(to_numpy=None), TypeError, r"sort_index\(\)\.to_numpy\(\)"),
    ],
)
def test_consumers_report_expected_table_format_for_grid(function, Q, error_type, message):
    with pytest.raises(error_type, match=message) as exc_info:
        function(GridWorld(), Q)
    assert str(exc_info.value).endswith("a dict such as {(0, 0): {'up': ...}}")


@pytest.mark.parametrize(
    "function", [*SCORING_FUNCTIONS, greedy_path, rollout, play, format_policy, format_values]
)
def test_consumers_reject_undeclared_action(function):
    message = r"action 'Left' in state \(0, 0\), .* \['up', 'down', 'left', 'right'\]$"
    with pytest.raises(ValueError, match=message):
        function(make_grid("SG"), {(0, 0): {"Left": 9.0, "right": 1.0}})
    with pytest.raises(ValueError, match=r"action 3 in state 0, .* \[0, 1, 2\]$"):
        function(CHAIN_MDP, dict.fromkeys(range(4), {1: 0, 2: 5, 3: 2}))
    with pytest.raises(ValueError, match="action 3 in state 0, .* transpose"):
        function(CHAIN_MDP, dict.fromkeys(range(3), dict.fromkeys(range(4), 5)))
    with pytest.raises(ValueError, match="shares no state .* transpose"):
        function(make_grid("SG"), dict.fromkeys(ACTIONS, {(0, 0): 5}))


def test_consumers_accept_masked_actions():
    assert is_optimal(make_grid("SG", mask=True), {(0, 0): {"left": 9.0, "right": 1.0}})
    world = GamblerWorld()  # It declares no actions.
    assert is_optimal(world, {s: {0: 9} | row for s, row in value_iteration(world).items()})


def test_train_until_optimal_drops_undeclared_action_when_resuming():
    Q = {(0, 0): {"jump": 9.0, "right": 1.0}}
    assert train_until_optimal(sarsa, make_grid("SG"), Q=Q) == ({(0, 0): {"right": 1.0}}, [])


@pytest.mark.parametrize("Q", [dict.fromkeys(range(3), dict.fromkeys(range(4), 5)), [[5] * 4] * 3])
def test_consumers_suggest_transpose(Q):
    for function in iter_chain_consumers():
        with pytest.raises(ValueError, match="may need a transpose"):
            function(Q)


WALLED_GRID = GridWorld((3, 5), walls=[(1, 1), (0, 3)])


@pytest.mark.parametrize("function", SCORING_FUNCTIONS)
@pytest.mark.parametrize(
    "world, convert_key, unknown_state, missing_state",
    [
        (WALLED_GRID, lambda cell: (cell[0] + 1, cell[1] + 1), (1, 5), (0, 0)),
        (WALLED_GRID, lambda cell: cell[::-1], (4, 0), (0, 4)),
        (CHAIN_MDP, lambda state: state + 1, 4, 0),
        (
            Rooms(["ab", "bc", "cd"], start="a", goal="d"),
            {"a": "a", "b": "b", "c": "C"}.get,
            "C",
            "c",
        ),
    ],
)
def test_scoring_rejects_impossible_state_with_missing_state(
    function, world, convert_key, unknown_state, missing_state
):
    Q = {convert_key(state): row for state, row in value_iteration(world).items()}
    message = (
        f"has state {unknown_state!r}, which env cannot have, and lacks state {missing_state!r}"
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        function(world, Q)


def test_scoring_accepts_padding_and_rows_on_walls_and_terminal_states():
    Q = value_iteration(WALLED_GRID)
    row = dict.fromkeys(ACTIONS, 0)
    assert is_optimal(
        WALLED_GRID, dict.fromkeys(itertools.product(range(-1, 6), repeat=2), row) | Q
    )
    del Q[0, 4]
    assert is_optimal(WALLED_GRID, Q | {(1, 1): row, (2, 4): row})
    world = MDP({0: [[(1, "terminal", 1, True)]], 1: [[(1, 0, 0, False)]]}, 0)
    assert is_optimal(world, {0: 0, "terminal": 0})


def test_scoring_accepts_impossible_state_if_only_unreachable_states_are_missing():
    assert is_optimal(make_grid("SG#."), {(0, 0): "right", None: "up"})


@pytest.mark.parametrize("train", TRAINING_FUNCTIONS)
def test_scoring_accepts_table_resumed_from_world_of_another_shape(train):
    world = make_grid("S.G#.")  # The last cell is never visited.
    Q, _ = train(world, Q=value_iteration(GridWorld(3)), seed=0)
    assert is_optimal(world, Q)


@pytest.mark.parametrize("function", [rollout, lambda env, Q: q_learning(env, Q=Q)])
@pytest.mark.parametrize("Q", [{"0": CHAIN_ROW, "1": CHAIN_ROW}, {(0, 2): 1.0, (2, 2): 1.0}])
def test_consumers_require_keys_structured_like_states_of_plain_env(function, Q):
    world = ChainWorld()
    env = SimpleNamespace(actions=world.actions, reset=world.reset, step=world.step)
    with pytest.raises(ValueError, match=r"shares no state.*\{0: \{0: \.\.\.\}\}"):
        function(env, Q)


def test_learner_resets_plain_env_once_per_episode_when_resuming():
    starts = itertools.count()
    env = SimpleNamespace(actions="a", reset=starts.__next__, step=lambda action: (0, 1, True))
    Q, _ = q_learning(env, 3, alpha=1, Q={9: {"a": 0}})
    assert Q == {9: {"a": 0}, 0: {"a": 1}, 1: {"a": 1}, 2: {"a": 1}}


@pytest.mark.parametrize("keys", [[((0, 0), "up"), ((0, 0), "down")], [(0, 0, "up")], ["s0", "s1"]])
def test_greedy_policy_rejects_dict_of_floats(keys):
    with pytest.raises(ValueError, match=re.escape("nested, as in {state: {action: value}}")):
        greedy_policy(dict(zip(keys, [0.5, 2])))
    for policy in dict(zip(keys, [1, 2])), dict(zip(keys, [1, "up"])):
        assert greedy_policy(policy) == policy


@pytest.mark.parametrize("function", SCORING_FUNCTIONS)
@pytest.mark.parametrize("world", [CHAIN_MDP, GridWorld()])
def test_scoring_advises_nesting_flat_table(function, world):
    with pytest.raises(ValueError, match="expected rows nested in a dict") as exc_info:
        function(world, flatten_q_table(value_iteration(world)))
    assert "ravel" not in str(exc_info.value)


def test_is_optimal_mentions_states_method_for_too_long_array():
    for world, Q, expected in [
        (ChainWorld(), CHAIN_Q * 2, True),
        (ChainWorld(), CHAIN_Q[1:], False),
        (CHAIN_MDP, CHAIN_Q * 2, False),
    ]:
        with pytest.raises(ValueError, match="Q has shape") as exc_info:
            is_optimal(world, Q)
        assert ("states()" in str(exc_info.value)) == expected


def test_is_optimal_reports_contents_of_string_policy_with_correct_shape():
    with pytest.raises(ValueError, match=r"shape \(4,\), read as \{0: '2'"):
        is_optimal(CHAIN_MDP, ["2"] * 4)


def test_is_optimal_reads_array_indices_from_0():
    rewarded = [(1, 0, 1, True)]
    unrewarded = [(1, 0, 0, True)]
    world = MDP({0: {1: rewarded, 2: unrewarded}}, 0)
    message = r"\(1, 2\).*\(1, 3\) indexed from 0"
    with pytest.raises(ValueError, match=message) as exc_info:
        is_optimal(world, [[0, 1]])
    assert ARRAY_HINT_PHRASE in str(exc_info.value)
    assert is_optimal(world, [[9, 1, 0]])
    assert not is_optimal(world, [[9, 0, 1]])
    for table in [
        {0: {-1: rewarded, 1: unrewarded}},
        {0: [rewarded, unrewarded], -1: [rewarded]},
        {0: [rewarded, unrewarded], "a": [unrewarded]},
    ]:
        with pytest.raises(ValueError, match="Q has shape") as exc_info:
            is_optimal(MDP(table, 0), [[1, 0]])
        assert ARRAY_HINT_PHRASE not in str(exc_info.value)  # No array index is -1 or "a".


def test_consumers_accept_ragged_rows_and_omitted_trailing_terminal_rows():
    world = GamblerWorld()
    optimal_Q = value_iteration(world)
    ragged = [[], *([9, *optimal_Q[capital].values()] for capital in range(1, 6))]
    padded = [row + [9] * (4 - len(row)) for row in [*ragged, []]]
    for Q in [ragged, [*ragged, []], padded, dict(enumerate(ragged)), dict(enumerate(padded))]:
        assert is_optimal(world, Q)
        assert train_until_optimal(sarsa, world, Q=Q) == (optimal_Q, [])
        assert format_policy(world, Q) == format_policy(world, dict(sorted(optimal_Q.items())))
    for Q in [ragged[:-1], [*padded, []], [row[1:] for row in padded]]:
        with pytest.raises(ValueError, match=r"Q has shape.*\(7, 4\)"):
            is_optimal(world, Q)


def test_is_optimal_accepts_array_covering_declared_but_unreachable_indices():
    rooms = Rooms([(0, 1), (1, 2)], start=0, goal=1)
    assert is_optimal(rooms, [[0, 1, 0]] * 3)
    assert is_optimal(rooms, [[0, 1]] * 3)
    assert is_optimal(MDP([[[(1, 0, 0, True)]], []], 0), [[1], [1]])
    assert is_optimal(MDP([[[(1, 1, 0, True)]]], 0, goals=[1, 2]), [[1]] * 3)


def test_rollout_checks_only_column_count_if_states_are_unknown(monkeypatch):
    monkeypatch.setattr(gridrl, "MAX_STATES", 2)
    world = ChainWorld()
    model_free_env = SimpleNamespace(actions=world.actions, reset=world.reset, step=world.step)
    for env in [world, model_free_env]:
        assert rollout(env, CHAIN_Q * 2) == rollout(CHAIN_MDP, CHAIN_Q)
        with pytest.raises(ValueError, match=r"\(4, 2\).*\(states, 3\)"):
            rollout(env, [[0, 1]] * 4)


# A wrapper that transforms observations may keep the original observation_space.
@pytest.mark.parametrize("observation_space", [None, GymnasiumChainEnv.observation_space])
def test_from_gymnasium_requires_table_keys_structured_like_observations(observation_space):
    def make_env():
        env = GymnasiumChainEnv(lambda state: divmod(state, 2))
        env.observation_space = observation_space
        return from_gymnasium(env)

    Q = {divmod(state, 2): row for state, row in enumerate(CHAIN_Q)}
    string_key_Q = {str(state): row for state, row in Q.items()}
    nested_key_Q = {(state, 2): [0] * 3 for state in Q}
    for function in ENV_CONSUMERS:
        function(make_env(), Q)
        for invalid_Q in [string_key_Q, nested_key_Q]:
            with pytest.raises(ValueError, match="shares no state"):
                function(make_env(), invalid_Q)
    adapter = make_env()
    assert len(rollout(adapter, Q)) == 3
    assert adapter.env.reset_count == 1


def test_consumers_read_labeled_array_by_label():
    def make_series(items):
        return SimpleNamespace(keys=items.keys, tolist=lambda: list(items.values()), shape=(2,))

    assert greedy_policy(make_series({3: 0, 0: 2})) == {3: 0, 0: 2}
    assert greedy_policy({0: make_series({"up": 0, "left": 1})}) == {0: "left"}
    assert evaluate(CHAIN_MDP, make_series({2: 1, 0: 2}), gamma=1) == -3


def test_train_until_optimal_accepts_learner_returning_array_of_correct_shape():
    received_tables = []
    returned_tables = [[[5, 0, 0]] * 4, [[7, 0, 0]] * 4, CHAIN_Q, CHAIN_Q[1:]]

    def stub_learner(env, episodes, Q, **options):
        received_tables.append(Q)
        return returned_tables.pop(0), [0] * episodes

    Q, _ = train_until_optimal(stub_learner, ChainWorld(), epsilon=0.1)
    assert Q == CHAIN_Q
    assert received_tables == [None, None, {state: {0: 5, 1: 5, 2: 5} for state in range(4)}]
    with pytest.raises(ValueError, match=r"shape \(3, 3\)"):
        train_until_optimal(stub_learner, ChainWorld())


@pytest.mark.parametrize("function", [rollout, greedy_path, evaluate])
@pytest.mark.parametrize("entry", ["right", {"right": 5}])
def test_consumers_following_one_path_do_not_read_unvisited_rows(function, entry):
    world = make_corridor(3)
    Q = {(0, 0): entry, (0, 1): entry}
    assert function(world, Q | {"unvisited": {"right": "not a number"}}) == function(world, Q)


@pytest.mark.parametrize("train", TRAINING_FUNCTIONS)
@pytest.mark.parametrize(
    "old_world, new_world",
    [
        (make_grid("S.G/...", mask=True), make_grid("S#G/...", mask=True)),
        (
            Rooms(["ab", "bd", "ac", "cd"], start="a", goal="d"),
            Rooms(["ac", "cd"], start="a", goal="d"),
        ),
        (Rooms(["ab", "bd"], start="a", goal="d"), Rooms(["ac", "cb", "bd"], start="a", goal="d")),
    ],
)
def test_learner_drops_illegal_actions_when_resuming(train, old_world, new_world):
    Q, _ = train(new_world, Q=value_iteration(old_world), seed=0)
    assert greedy_path(new_world, Q) == shortest_path(new_world)
    assert all(action in new_world.legal_actions(state) for state, action in flatten_q_table(Q))


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "deserialize, serialized",
    [
        (ast.literal_eval, "{(0, 0): {'up': -0.1, 'down': 0.0, 'left': 0.0, 'right': 1.9}}"),
        (
            pickle.loads,
            b"(dp0\n(I0\nI0\ntp1\n(dp2\nVup\np3\nF-0.1\nsVdown\np4\nF0.0\nsVleft\np5\n"
            b"F0.0\nsVright\np6\nF1.9\nss.",
        ),
    ],
)
def test_learner_resumes_table_serialized_by_earlier_version(learner, deserialize, serialized):
    world = make_grid("SG")
    stored_Q = deserialize(serialized)
    Q, _ = learner(world, 0, Q=stored_Q)
    assert stored_Q == Q
    assert is_optimal(world, stored_Q)


# ==== Argument validation =========================================================================


@pytest.mark.parametrize(
    "function, name, value, error_type",
    [
        (partial(sarsa, GridWorld()), "alpha", 1.5, ValueError),
        (partial(sarsa, GridWorld()), "gamma", nan, ValueError),
        (partial(sarsa, GridWorld()), "Q", 1, TypeError),
        (partial(Run, GridWorld()), "episodes", -1, ValueError),
        (partial(Run, GridWorld()), "max_steps", 0, ValueError),
        (partial(Run, GridWorld()), "initial", inf, ValueError),
        (partial(Run, GridWorld()), "epsilon", -0.1, ValueError),
        (partial(evaluate, GridWorld(), {}), "gamma", 2, ValueError),
        (partial(evaluate, GridWorld(), {}), "epsilon", 2, ValueError),
        (partial(is_optimal, GridWorld(), {}), "tolerance", 5, ValueError),
        (partial(is_optimal, GridWorld(), {}), "tolerance", "5%", TypeError),
        (partial(check_optimality, GridWorld(), {}), "tolerance", nan, ValueError),
        (partial(train_until_optimal, sarsa, GridWorld()), "tolerance", -0.1, ValueError),
        (GridWorld, "size", 0, ValueError),
        (GridWorld, "size", 10**6, ValueError),
        (GridWorld, "slip", 1.1, ValueError),
        (GridWorld, "wind", [1], ValueError),
        (GridWorld, "step_reward", nan, ValueError),
        (GridWorld, "start", (-1, 0), ValueError),
        (GridWorld, "start", (3, 3), ValueError),
        (GridWorld, "goal", (0, 4), ValueError),
        (GridWorld, "goal_reward", inf, ValueError),
        (GridWorld, "gamma", 2, ValueError),
        (partial(sarsa, GridWorld()), "episodes", 1e4, TypeError),
        (partial(sarsa, GridWorld()), "alpha", "0.1", TypeError),
        (partial(sarsa, GridWorld()), "epsilon", None, TypeError),
        (partial(sarsa, GridWorld()), "gamma", (0.9,), TypeError),
        (partial(sarsa, GridWorld()), "seed", 1.5, TypeError),
        (partial(sarsa, GridWorld()), "on_episode", 7, TypeError),
        (partial(train_until_optimal, sarsa, GridWorld()), "episodes", 1e4, TypeError),
        (partial(train_until_optimal, sarsa, GridWorld()), "seed", 1.5, TypeError),
        (partial(train_until_optimal, sarsa, GridWorld()), "on_episode", 7, TypeError),
        (partial(train_until_optimal, env=GridWorld()), "learner", "sarsa", TypeError),
        (q_learning, "env", "cliff", TypeError),
        (q_learning, "env", GridWorld, TypeError),
        (partial(format_policy, GridWorld(), {}), "width", "wide", TypeError),
        (partial(format_values, WORLDS["rooms"](), {}), "width", "wide", TypeError),
        (partial(format_curves, {}), "width", "wide", TypeError),
        (partial(format_curves, {"a": [1]}), "window", 0.5, TypeError),
        (format_curves, "curves", [1, 2], TypeError),
        (partial(play, GridWorld(), {}), "delay", "slow", TypeError),
        (partial(shortest_path, GridWorld()), "start", 3, TypeError),
        (GridWorld, "size", 4.5, TypeError),
        (GridWorld, "size", (4, 4, 4), ValueError),
        (GridWorld, "start", 3, TypeError),
        (GridWorld, "goal", 15, TypeError),
        (GridWorld, "goal", (1.5, 2), TypeError),
        (GridWorld, "walls", (1, 1), TypeError),
        (GridWorld, "holes", 5, TypeError),
        (GridWorld, "wind", [0, 0.5, 0, 0], TypeError),
        (GridWorld, "rewards", [-5], TypeError),
        (GridWorld, "terminal", "False", TypeError),
        (partial(make_grid, "S.G"), "walls", (0, 1), TypeError),
        (partial(make_grid, "S.G"), "legend", "1=wall", TypeError),
        (partial(GridWorld.from_image, size=3), "image", "map.png", TypeError),
        (partial(Rooms, start=1, goal=2), "doors", [1, 2], TypeError),
        (partial(Rooms, [(1, 2)], start=1), "goal", [2], TypeError),
        (partial(MDP, start=0), "table", 7, TypeError),
        (partial(MDP, [[[(1, 0, 0, True)]]]), "start", (0, {"prob": 1}), TypeError),
        (partial(MDP, [[[(1, 0, 0, True)]]]), "start", [1.0], TypeError),
        (partial(MDP, [[[(1, 0, 0, True)]]], 0), "goals", 15, TypeError),
    ],
)
def test_validation_error_names_parameter_and_value(function, name, value, error_type):
    with pytest.raises(error_type, match=f"{name} .*{re.escape(repr(value))}"):
        function(**{name: value})


@pytest.mark.parametrize(
    "message, function",
    [
        ("from_gymnasium", lambda: q_learning(FakeGymnasiumEnv())),
        ("Discrete actions", lambda: from_gymnasium(SimpleNamespace(action_space=None))),
        ("be discrete", lambda: sarsa(from_gymnasium(FakeGymnasiumEnv(observation=[0.5])))),
        ("no transition model", lambda: evaluate(ScriptedEnv(), {})),
        ("Q, rewards = ", lambda: greedy_path(GridWorld(), q_learning(GridWorld(), 1))),
        ("row of values", lambda: sarsa(GridWorld(), Q=make_constant_policy("up", GridWorld()))),
        (r"text .* join .*\['SF', 'FG'\]", lambda: GridWorld.from_text(["SF", "FG"])),
        ("goals must be a collection", lambda: MDP([[[(1, 0, 0, True)]]], 0, goals="terminal")),
    ],
)
def test_validation_raises_type_error_with_cause(message, function):
    with pytest.raises(TypeError, match=message):
        function()


def make_non_repeatable_policy():
    """Return a policy function that returns a different action on each call."""
    actions = itertools.cycle(ACTIONS)
    return lambda state: next(actions)


@pytest.mark.parametrize(
    "message, function",
    [
        (r"alpha\(3\) .*1.5", lambda: sarsa(GridWorld(), alpha=lambda episode: episode / 2)),
        ("'up' is illegal", lambda: GridWorld(mask=True).step("up")),
        ("no legal action", lambda: sarsa(ScriptedEnv(actions=[]))),
        ("reward must be .* got nan", lambda: q_learning(ScriptedEnv(("s0", nan, False)))),
        ("shares no state", lambda: is_optimal(GridWorld(), {0: {0: 1}})),
        ("no action", lambda: sarsa(GridWorld(), Q={(0, 0): {0: 1}})),
        ("no action", lambda: sarsa(ScriptedEnv(), Q={"s0": {0: 1}})),
        ("shares no state", lambda: rollout(LotteryWorld(), {"unknown": "bet"})),
        ("shares no state", lambda: evaluate(GridWorld(), {0: "up"}.get)),
        ("samples its action", lambda: evaluate(GridWorld(), make_non_repeatable_policy())),
        ("'north' is illegal", lambda: evaluate(GridWorld(), lambda state: "north")),
        (
            r"at \(0, 0\) must sum to 1, got 0.5",
            lambda: evaluate(GridWorld(), lambda state: {"up": 0.5}),
        ),
        ("below 1", lambda: value_iteration(MDP([{"follow": [(1, 0, 1, False)]}], 0), 1)),
        (
            "read as a policy.* got .'rihgt'",
            lambda: evaluate(make_corridor(3), {(0, 0): "right", (0, 1): "rihgt"}),
        ),
        (r"Q\[\(0, 0\)\] .* got -inf", lambda: sarsa(GridWorld(), Q={(0, 0): {"up": -inf}})),
        ("sum to 1, got 0.9", lambda: MDP([[[(0.9, 0, 0, True)]]], 0)),
        ("probability must be .* got -1", lambda: MDP([[[(2, 0, 0, True), (-1, 0, 0, True)]]], 0)),
        ("reward must be .* got nan", lambda: MDP([[[(1, 0, nan, True)]]], 0)),
        (r"reward must be .* to 1e\+30, got 1e\+31", lambda: MDP([[[(1, 0, 1e31, True)]]], 0)),
        ("state 7 has no legal action", lambda: MDP([[[(1, 7, 0, False)]]], 0)),
        ("start must sum to 1, got 0.5", lambda: MDP([[[(1, 0, 0, True)]]], {0: 0.5})),
        ("goal .* on a hole", lambda: GridWorld(holes=[(3, 3)])),
        ("rewards .* on a wall", lambda: make_grid("SG#", rewards={(0, 2): 1})),
        ("legend has '~'", lambda: make_grid("SG", legend={"~": "wall:1"})),
        ("start must differ from goal", lambda: Rooms([(1, 2)], start=1, goal=1)),
        ("goal must be a room .* got 9", lambda: Rooms([(1, 2)], start=1, goal=9)),
        ("gamma must be below 1", lambda: value_iteration(WORLDS["rooms"](), 1)),
    ],
)
def test_validation_raises_value_error_with_cause(message, function):
    with pytest.raises(ValueError, match=message):
        function()


# ==== Text rendering ==============================================================================


def test_format_values_renders_numbers_if_they_fit_and_heat_map_otherwise():
    world = make_grid("S.G")
    assert format_values(world, value_iteration(world, 0.5)) == "  4.00 10.00     G"
    world = make_corridor(15)
    heat_map, legend = format_values(world, value_iteration(world, 1), 29).split("\n", 1)
    assert heat_map == ",,::;;==**%%@@G"
    assert legend.startswith("low -3 ")


def test_format_values_accepts_state_values():
    world = make_grid("S.G", gamma=1)
    V = policy_values(world, make_constant_policy("right", world))
    assert format_values(world, V) == "  9.00 10.00     G"
    assert format_values(world, policy_values(world, {})) == " -inf -inf    G"
    rooms = Rooms(["ab"], start="a", goal="b")
    assert format_values(rooms, policy_values(rooms, {})) == "'a': 100"


@pytest.mark.parametrize("render", [format_policy, format_values])
@pytest.mark.parametrize("width", [80, 8, 4])
def test_format_policy_and_format_values_never_hide_terrain(render, width):
    world = make_grid("S..H/.#../C.../...G")
    other_world_Q = value_iteration(GridWorld(5))
    Q = {cell: other_world_Q[cell] for cell in world.states()}
    rendering = render(world, other_world_Q, width)
    assert rendering == render(world, Q, width)
    assert set("H#CG") <= set(rendering)
    other_world_V = get_state_values(other_world_Q)
    assert format_values(world, other_world_V, width) == format_values(world, Q, width)


def test_format_values_shows_goal_value_only_if_not_terminal():
    V = {(0, 0): 1, (0, 1): 2}
    assert format_values(make_grid("SG"), V) == " 1.00    G"
    assert format_values(make_grid("SG", terminal=False), V) == " 1.00 2.00"


def test_format_curves_plots_moving_averages():
    chart = format_curves({"up": [0, 20] * 50, "flat\x1b": [0] * 100}, window=2)
    _, *plot_rows, _, axis_labels, legend = chart.splitlines()
    assert len(plot_rows) == 11
    assert plot_rows[0].split() == ["10", "|" + "*" * 68]
    assert plot_rows[-1].split() == ["0", "|" + "o" * 68]
    assert axis_labels.split() == ["2", "episode", "100"]
    assert "* up   o flat\\x1b" in legend


@pytest.mark.parametrize("convert", [deque, tuple, partial(array, "d")])
def test_format_curves_accepts_any_sequence(convert):
    chart = format_curves({"a": convert(range(30))})
    assert chart == format_curves({"a": list(range(30))})
    assert chart.startswith("Return per episode")


@pytest.mark.parametrize(
    "rewards, error_type",
    [([1, nan], ValueError), ([-inf], ValueError), (["1"], TypeError), ({0: 1.0}, TypeError)],
)
def test_format_curves_names_invalid_curve(rewards, error_type):
    with pytest.raises(error_type, match=r"curves\['b'\] must"):
        format_curves({"a": [1, 2], "b": rewards})


@given(curves=st.lists(st.lists(st.integers(-(10**6), 10**6), max_size=80), max_size=3))
@example(curves=[[-1_000_000]])
@example(curves=[[0, 1e-12]])
def test_format_curves_fits_width(curves):
    chart = format_curves({str(index): rewards for index, rewards in enumerate(curves)})
    assert 0 < max(map(len, chart.splitlines())) <= 80


@pytest.mark.parametrize(
    "world, policy, pattern",
    [
        (
            make_corridor(3, random_start=True),
            make_constant_policy("right", make_corridor(3)),
            "S . A\nReached .* 2 steps",
        ),
        (make_grid("SG"), {}, r"still at \(0, 0\)"),
        (make_grid("H/S/G"), {}, r"1 step .* ends at \(0, 0\)"),
    ],
)
def test_play_reports_final_state(world, policy, pattern, capsys):
    play(world, policy, delay=0, seed=0)
    assert re.search(pattern, capsys.readouterr().out)


@pytest.mark.parametrize(
    "shell, frame_count", [(SimpleNamespace(kernel=1), 3), (SimpleNamespace(), 1), (None, 1)]
)
def test_play_animates_under_ipython_only_in_kernel(shell, frame_count, capsys):
    module = SimpleNamespace(get_ipython=lambda: shell, clear_output=lambda wait: print("cleared"))
    modules = dict.fromkeys(["IPython", "IPython.display", "ipykernel"], module)
    world = make_grid("S.G")
    with mock.patch.dict(sys.modules, modules):
        play(world, make_constant_policy("right", world), delay=0)
    animation, _, _ = capsys.readouterr().out.partition("Reached")
    assert animation.split("cleared\n") == [" A . G\n", " S A G\n", " S . A\n"][-frame_count:]


# ==== Command line ================================================================================

MAZE = "S..#./.#.#./.#.../...#G"

# Each is asserted both present and absent, so that a reworded report fails a positive assertion.
SOLVER_PHRASE = "solver"
INITIAL_VALUE_SOURCE_PHRASE = "taken from"
UNTIL_OPTIMAL_PHRASE = "once it is optimal"
HIGHER_RETURN_PHRASE = "earns more"
EXPLORATION_PHRASE = "exploring"

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and terminals")


def get_unwrapped_report(*arguments):
    return unwrap_text(get_report(*arguments))


def get_json_report(*arguments):
    return json.loads(get_report(*arguments, "--json"))


def parse_summary_row(report, name):
    """Return the nonempty fields of the named row in the report's summary table."""
    return re.findall(rf"^{name}  +([-\d].*%.*)", report, re.MULTILINE)[-1].split()


@pytest.mark.parametrize(
    "name, expected_text",
    [
        ("tutorial", "4.61"),
        ("obstacles", "277.78"),
        ("rooms", "2=256"),
        ("cliff", "-20.71"),
        ("windy", "15 steps"),
        ("lake", "0.542026"),
    ],
)
def test_cli_preset_runs_fixed_episode_count_with_short_report(name, expected_text):
    report = get_report(name)
    assert expected_text in report
    assert SOLVER_PHRASE not in report
    assert INITIAL_VALUE_SOURCE_PHRASE not in unwrap_text(report)
    optimal_count = len(re.findall("Verdict: (.*the shortest|within 1%)", report))
    assert optimal_count == (1 if name == "cliff" else 2)
    q_learning_episodes, *_ = parse_summary_row(report, "Q-learning")
    sarsa_episodes, *_ = parse_summary_row(report, "SARSA")
    assert q_learning_episodes == sarsa_episodes
    assert report.isascii()
    assert max(map(len, report.splitlines())) <= 80
    assert report.count("\n") <= (125 if name == "obstacles" else 65)


@pytest.mark.parametrize("name", ["tutorial", "cliff", "lake"])
def test_cli_preset_with_slip_trains_until_optimal(name):
    report = get_unwrapped_report(name, "--slip", 0.2)
    assert UNTIL_OPTIMAL_PHRASE in report
    assert report.count("Verdict: within 1%") == 2


def test_cli_cliff_report_contrasts_on_policy_and_off_policy():
    report = get_report("cliff")
    _, *q_learning_fields, q_learning_exploring_return = parse_summary_row(report, "Q-learning")
    _, *sarsa_fields, sarsa_exploring_return = parse_summary_row(report, "SARSA")
    assert q_learning_fields == ["-13", "0.00%", "100.0%"]
    assert sarsa_fields == ["-17", "30.77%", "100.0%"]
    assert float(q_learning_exploring_return) == approx(-51, abs=1)
    assert float(sarsa_exploring_return) == approx(-23, abs=1)
    assert parse_summary_row(report, "Best exploring")[-1] == "-20.71"
    assert f"SARSA {HIGHER_RETURN_PHRASE} while exploring" in report
    assert HIGHER_RETURN_PHRASE not in get_unwrapped_report("windy")

    results = get_json_report("cliff")
    assert results.keys() >= {"shortest_path", "best_return", "certain", "exact", "learners"}
    assert results["exact"].keys() >= {"path", "policy", "Q", "return", "reaches_goal", "gamma"}
    sarsa_result = results["learners"]["sarsa"]
    assert sarsa_result["optimal"] is False
    assert count_steps(sarsa_result["path"]) == 17
    assert sarsa_result["reaches_goal"] == 1
    assert [[3, 0], "up"] in sarsa_result["policy"]
    assert len(sarsa_result["Q"]) == 37
    expected_returns = {"learned": float(sarsa_exploring_return), "best": -20.71, "exact": -51.81}
    assert sarsa_result["exploring"] == approx(expected_returns, abs=0.01)


def test_cli_passes_flags_to_learner_and_reports_mean_return_per_fifth():
    flags = shlex.split("--episodes 10 --alpha .5 --gamma .7 --epsilon .3 --seed 4 --learner SARSA")
    _, rewards = sarsa(GridWorld(), 10, 0.5, 0.7, 0.3, seed=4)
    learner_results = get_json_report(*flags)["learners"]
    assert [result["rewards"] for result in learner_results.values()] == [rewards]
    means = [f"{fmean(batch):.2f}" for batch in itertools.batched(rewards, 2, strict=True)]
    assert " ".join(["SARSA", *means]) in get_unwrapped_report(*flags)


def test_cli_default_report_labels_its_columns():
    report = get_unwrapped_report()
    assert "discounted return" in report
    assert "truncated at 10,000 steps" in report
    assert "Episodes 1-100 101-200 201-300 301-400 401-500" in report
    # Runs of different lengths cannot share episode ranges.
    assert "Fifth of the run 1st" in get_unwrapped_report("--size", 15)


def test_cli_reports_exploring_return_only_if_epsilon_changes_optimal_policy():
    assert EXPLORATION_PHRASE not in get_unwrapped_report().lower()
    assert f"{EXPLORATION_PHRASE.capitalize()} is the return" in get_unwrapped_report("cliff")
    results = get_json_report()  # The JSON output includes it in either case.
    assert results["best_exploring"]["return_exploring"] == approx(4.007, abs=0.001)
    assert results["learners"]["sarsa"]["exploring"].keys() == {"learned", "best", "exact"}


def test_cli_verdict_includes_path_failure_reason():
    Q, _ = sarsa(GridWorld(), 3, seed=0)
    with pytest.raises(NoRouteError) as exc_info:
        greedy_path(GridWorld(), Q)
    assert f"SARSA Verdict: not optimal: {exc_info.value}." in get_unwrapped_report("--episodes", 3)
    # No reason is given on the lake, where the optimal policy has no path either.
    assert get_unwrapped_report("lake", "--episodes", 3).endswith("not optimal.")


def test_cli_size_trains_until_optimal_unless_episodes_is_given():
    assert get_unwrapped_report("--size", 15).count("Verdict: 28 steps, the shortest") == 2
    result = get_json_report("--size", 6, "--episodes", 500)["learners"]["sarsa"]
    preset_result = get_json_report()["learners"]["sarsa"]
    _, expected_rewards = sarsa(GridWorld(6), seed=0)
    assert result["rewards"] == expected_rewards
    assert result["settings"] == preset_result["settings"]


def test_cli_reports_settings_of_first_attempt():
    first, *_ = record_attempts(GridWorld(slip=0.2), episodes=1000)
    rates = f"alpha decaying from {first.alpha(0)}, gamma 0.99, epsilon {first.epsilon:g}"
    assert f"{rates}, initial Q-value {first.initial:.4g}," in get_unwrapped_report("--slip", 0.2)


def test_cli_fixed_length_run_explores_by_default_only_in_stochastic_world(write_map):
    def get_result(*flags):
        return get_json_report(*flags, "--learner", "q-learning")["learners"]["q-learning"]

    lake_result = get_result("lake", "--slip", 0.2, "--episodes", 3000)
    assert lake_result["optimal"]
    assert lake_result["settings"]["epsilon"] == {"falling_from": 0.03}
    assert get_result("--slip", 0.2, "--episodes", 5, "--epsilon", 0)["settings"]["epsilon"] == 0
    assert get_result(write_map(MAZE), "--episodes", 5)["settings"]["epsilon"] == 0


def test_cli_exact_reports_optimal_values_and_path_of_preset():
    report = get_unwrapped_report("--exact")
    assert "Exact values 4.61 5.67 6.73 7.81" in report
    assert "[>][>][>] G" in report
    lake_report = get_report("lake", "--exact")
    assert parse_summary_row(lake_report, "Exact") == ["0.542026", "0.00%", "82.4%"]


@pytest.mark.parametrize("slip, expected", [(0.0003, "99.9%"), (1e-9, "100.0%")])
def test_cli_shows_100_percent_only_for_goal_probability_1(write_map, slip, expected):
    report = get_report(write_map("SG/H#"), "--exact", "--slip", slip)
    assert parse_summary_row(report, "Exact")[-1] == expected


def test_cli_exact_animates_shortest_path_of_map(write_map):
    assert "Reached the goal in 7 steps." in get_report(write_map(MAZE), "--exact", "--animate")


def test_cli_passes_flags_to_map_parser(write_map):
    flags = "--legend 0=floor,==wall --legend =floor --start 0,0 --goal 0,2 --episodes 0 --gamma 1"
    results = get_json_report(write_map("0,=,0/0,,0"), *flags.split())
    assert results["shortest_path"] == [[0, 0], [1, 0], [1, 1], [1, 2], [0, 2]]
    sarsa_result = results["learners"]["sarsa"]
    assert sarsa_result["path"] is None
    assert sarsa_result["return"] is None
    assert sarsa_result["reaches_goal"] == 0


def test_cli_legend_may_begin_with_minus_sign(write_map):
    results = get_json_report(write_map("S,-1,G/~,.,."), "--legend", "-1=wall,~=floor:-5")
    assert count_steps(results["shortest_path"]) == 4


def test_cli_map_trains_until_optimal_and_discloses_solver_use(write_map):
    report = get_unwrapped_report(write_map(MAZE, "utf-8-sig", "我的 map.txt"))
    assert report.count("Verdict: 7 steps, the shortest.") == 2
    assert SOLVER_PHRASE in report
    assert f"initial Q-value 10, {INITIAL_VALUE_SOURCE_PHRASE} the optimal" in report
    assert UNTIL_OPTIMAL_PHRASE in report
    assert UNTIL_OPTIMAL_PHRASE not in get_unwrapped_report(write_map(MAZE), "--episodes", 5)


@pytest.mark.parametrize(
    "rows, flags, verdict",
    [
        (MAZE, "--slip 0.2", "within 1%"),
        (MAZE, "--episodes 0", "not optimal: .* unvisited"),
        ("S~G/...", "--legend ~=floor:-5", "4 steps, the highest return"),
        ("HS..G", "--step-reward -2 --goal-reward 1 --hazard-reward -1", "without the goal"),
        ("...#/G.H./H.S.", "--slip 0.5 --goal-reward 1 --epsilon 0.3", "not optimal: .*exploring"),
    ],
)
def test_cli_verdict_is_consistent_with_optimality_gap(write_map, rows, flags, verdict):
    report = get_report(write_map(rows), *flags.split())
    assert re.search(f"SARSA +Verdict: .*{verdict}", report)
    _, _, gap_percent, *_ = parse_summary_row(report, "SARSA")
    assert (float(gap_percent.strip("%")) > 1) == ("not optimal" in verdict)


def assert_usage_error(arguments, message):
    status, stdout, stderr = run_cli(*arguments)
    assert status == 2
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert message in stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("clif", "cliff, windy"),
        ("--alpha nan", "alpha"),
        ("--start 9,9", "(9, 9) is off"),
        ("--legend wall", "--legend"),
        ("--nonsense\x1b", "\\x1b"),
        ("--exact --seed 0", "--seed"),
        ("cliff --size 5", "--size"),
        ("--size 0", "size must"),
        ("rooms --slip 0.1", "--slip"),
    ],
)
def test_cli_invalid_arguments_print_one_line_and_exit_2(arguments, message):
    assert_usage_error(arguments.split(), message)


@pytest.mark.parametrize(
    "rows, encoding, message", [("S#G", "utf-8", "unreachable"), ("S.G", "utf-16", "UTF-8")]
)
def test_cli_invalid_map_prints_one_line_and_exits_2(write_map, rows, encoding, message):
    assert_usage_error([write_map(rows, encoding)], message)


def test_import_loads_command_line_modules_only_on_use():
    print_loaded = "print(sorted({'argparse', 'csv', 'json'} & sys.modules.keys()))"
    code = f"import sys, gridrl; {print_loaded}; gridrl.main(['-', '--json']); {print_loaded}"
    before, _, after = run_python("-S", "-c", code, stdin="S,.,G").stdout.splitlines()
    assert before == "[]"
    assert after == "['argparse', 'csv', 'json']"


def test_cli_runs_as_standalone_file_with_ascii_output(tmp_path):
    shutil.copy(gridrl.__file__, tmp_path)
    result = run_python("-S", "gridrl.py", "-", cwd=tmp_path, stdin="S.G", PYTHONIOENCODING="ascii")
    assert result.stderr == ""
    assert result.returncode == 0
    assert "2 steps, the shortest" in result.stdout


@posix_only
def test_cli_exits_silently_on_broken_pipe():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [sys.executable, gridrl.__file__]
    result = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert result.stderr == b""
    assert result.returncode == 141


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "redirect, status, stderr_line_count", [(">/dev/full", 1, 1), (">&-", 141, 0)]
)
def test_cli_prints_no_traceback_if_stdout_is_unwritable(redirect, status, stderr_line_count):
    command = shlex.join([sys.executable, gridrl.__file__, "--exact", "--animate"])
    result = subprocess.run(f"{command} {redirect}", shell=True, stderr=subprocess.PIPE)
    assert result.returncode == status
    assert result.stderr.count(b"\n") == stderr_line_count


@posix_only
@pytest.mark.parametrize(
    "flag, expected_output",
    [("--animate", b"A\r\x1b[J"), ("--episodes=99999999", b"Q-learning: episode")],
)
def test_cli_shows_animation_and_progress_on_terminal_until_sigint(flag, expected_output):
    controller_fd, terminal_fd = os.openpty()
    process = subprocess.Popen(
        [sys.executable, gridrl.__file__, flag],
        stdout=terminal_fd,
        stderr=terminal_fd,
        # The test runner may ignore SIGINT, and the child would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal_fd)
    output = b""
    while expected_output not in output:
        output += os.read(controller_fd, 65536)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    os.close(controller_fd)


# ==== Documentation ===============================================================================


def read_readme_blocks(language):
    """Return the contents of the README's fenced code blocks in that language."""
    readme = Path(__file__).with_name("README.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", readme, re.DOTALL)


def test_docstring_examples_pass():
    results = doctest.testmod(gridrl)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("world_class", [GridWorld, Rooms, MDP])
def test_help_shows_no_docstring_of_attribute_type(world_class):
    text = pydoc.render_doc(world_class)
    assert float.__doc__ not in text
    assert frozenset.__doc__ not in text


def test_readme_python_examples_pass():
    source = "\n".join(read_readme_blocks("pycon"))
    examples = doctest.DocTestParser().get_doctest(source, {}, "README", None, 0)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("name", WORLDS)
def test_readme_learner_reaches_optimum_on_preset(name):
    examples = doctest.DocTestParser().get_examples("\n".join(read_readme_blocks("pycon")))
    [definition] = [example.source for example in examples if "def sarsa_lambda" in example.source]
    namespace = {"Run": Run}
    exec(definition, namespace)
    world = WORLDS[name]()
    Q, _ = train_until_optimal(namespace["sarsa_lambda"], world, seed=0)
    assert is_optimal(world, Q)


def test_readme_value_comparison_detects_rule_that_train_until_optimal_accepts():
    def ignore_terminal_reward(world, **options):
        table = {
            state: {a: [(p, s, 0 if done else r, done) for p, s, r, done in row[a]] for a in row}
            for state, row in tabulate_grid(world).items()
        }
        return q_learning(MDP(table, world.start), **options)

    lake = WORLDS["lake"]()
    assert is_optimal(lake, train_until_optimal(ignore_terminal_reward, lake, seed=2)[0])
    world = GridWorld()
    Q, _ = ignore_terminal_reward(world, episodes=2000, alpha=0.5, epsilon=0, initial=10, seed=0)
    assert get_state_values(Q)[0, 0] < 0 < get_state_values(value_iteration(world))[0, 0]


def test_readme_commands_match_documented_output(tmp_path, monkeypatch):
    """A `cat` command creates its file from the output shown. A "..." line matches any lines."""
    monkeypatch.chdir(tmp_path)
    transcript = "".join(read_readme_blocks("console"))
    commands = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*?)(?=\$ |\Z)", transcript, re.MULTILINE)
    assert commands
    assert len(commands) == transcript.count("$ ")
    for command, expected_output in commands:
        program, filename, *arguments = shlex.split(command)
        if program == "cat":
            Path(filename).write_text(expected_output)
        else:
            pattern = "(.*\n)*".join(map(re.escape, expected_output.split("...\n")))
            assert re.fullmatch(pattern, get_report(*arguments)), command
