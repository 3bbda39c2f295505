"""Integration tests with Gymnasium, NumPy, pandas, Pillow, Jupyter and pip."""

import ast
import io
import json
import os
import re
import subprocess
import sys
import venv
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy
import pandas
import pytest
from gymnasium import spaces
from jupyter_client.manager import run_kernel
from PIL import ExifTags, Image, ImageDraw, ImageOps

from gridrl import (
    MDP,
    WORLDS,
    GridWorld,
    World,
    check_optimality,
    evaluate,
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

# ==== Shared helpers ==============================================================================

ROOT = Path(__file__).resolve().parent.parent
LEARNERS = [q_learning, sarsa]
LAKE_TABLE = gymnasium.make("FrozenLake-v1").unwrapped.P
LAKE_OPTIMAL_RETURN = 0.5420259  # at gamma 0.99


class LakeWorld(World):
    """Gymnasium's FrozenLake as a World subclass."""

    start = 0
    actions = range(4)

    def states(self):
        return list(LAKE_TABLE)

    def outcomes(self, state, action):
        return LAKE_TABLE[state][action]


class NumpyWorld(World):
    """A world whose states, actions and outcomes hold NumPy scalars."""

    start = (numpy.int64(0), numpy.str_("a"))
    actions = numpy.arange(2)

    def outcomes(self, state, action):
        position, label = state
        next_position = position + action
        done = next_position == numpy.int8(2)
        return [(numpy.float32(1), (next_position, label), numpy.float32(-0.1), done)]


class NumpyEnv:
    """An env with no transition model, whose reset and step return NumPy scalars."""

    actions = numpy.arange(2)

    def reset(self):
        return numpy.int64(0)

    def step(self, action):
        return numpy.int64(action), numpy.float32(0.1), numpy.bool_(action)


class DictObservationEnv(gymnasium.Env):
    """Returns a dict of integer arrays and mutates it in place, as Gymnasium's guide does."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(dict.fromkeys(["agent", "target"], spaces.Box(0, 3, (2,), int)))

    def reset(self, seed=None):
        self.observation = {"target": numpy.array([0, 3]), "agent": numpy.array([0, 0])}
        return self.observation, {}

    def step(self, action):
        self.observation["agent"][1] += action
        terminated = self.observation["agent"][1] == 3
        return self.observation, numpy.float32(-1), terminated, False, {}


def make_wrapped_env(env_id):
    return from_gymnasium(gymnasium.make(env_id))


def convert_to_mdp(env, **options):
    start_distribution = dict(enumerate(env.unwrapped.initial_state_distrib))
    return MDP(env.unwrapped.P, start_distribution, **options)


def make_inverse_time_decay(initial_value, half_life):
    return lambda episode: initial_value / (1 + episode / half_life)


def is_literal(value):
    """Return True if value survives a round trip through repr and ast.literal_eval."""
    return ast.literal_eval(repr(value)) == value


def round_trip_csv(Q, read_csv, **write_options):
    text = pandas.DataFrame(Q).to_csv(**write_options)
    return read_csv(io.StringIO(text))


def iter_q_table_consumers():
    """Yield each function that takes a Q-table, bound to each representation of FrozenLake."""
    for env in MDP(LAKE_TABLE, 0), LakeWorld(), make_wrapped_env("FrozenLake-v1"):
        for function in rollout, format_policy, format_values:
            yield partial(function, env)
        yield lambda Q, env=env: q_learning(env, 1, Q=Q)
        if isinstance(env, World):
            for function in is_optimal, evaluate, policy_values, greedy_path, play:
                yield partial(function, env)
            yield lambda Q, env=env: train_until_optimal(sarsa, env, Q=Q)


def read_readme_scripts():
    """Return one script per README section, since an example may use the previous one's names."""
    sections = (ROOT / "README.md").read_text("utf-8").split("\n## ")
    scripts = ["".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for text in sections]
    return [script for script in scripts if script]


def load_on_white_background(image_path):
    image = Image.open(image_path)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)


@pytest.fixture
def lake():
    return MDP(LAKE_TABLE, 0)


@pytest.fixture
def optimal_array(lake):
    """FrozenLake's optimal Q-table, as an array of shape (16, 4)."""
    Q = value_iteration(lake)
    return numpy.array([[Q[state][action] for action in range(4)] for state in range(16)])


@pytest.fixture
def image_path(tmp_path):
    """The obstacles preset, saved as a PNG whose floor is transparent black."""
    image = Image.new("RGBA", (482, 482))
    colors = {"wall": "black", "goal": "red"}
    for (row, column), kind in WORLDS["obstacles"]().terrain.items():
        box = (24 * column + 2, 24 * row + 2, 24 * column + 23, 24 * row + 23)
        ImageDraw.Draw(image).rectangle(box, colors[kind])
    path = tmp_path / "obstacles.png"
    image.save(path)
    return path


# ==== Gymnasium's transition tables ===============================================================


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "env_id, gamma, optimal_return, tolerance",
    [
        ("FrozenLake-v1", 0.99, LAKE_OPTIMAL_RETURN, 0.1),
        ("CliffWalking-v1", 1, -13, 0),
        ("Taxi-v4", 1, 7.93, 0.5),
    ],
)
def test_train_until_optimal_transfers_from_mdp_to_gymnasium_env(
    learner, env_id, gamma, optimal_return, tolerance
):
    env = gymnasium.make(env_id, max_episode_steps=1000)
    world = convert_to_mdp(env)
    optimal_Q = value_iteration(world, gamma)
    assert evaluate(world, optimal_Q, gamma) == pytest.approx(optimal_return)
    assert is_literal(optimal_Q)

    Q, _ = train_until_optimal(learner, convert_to_mdp(env), gamma=gamma, seed=0)
    assert is_literal(Q)
    returns = []
    for seed in range(300):
        rewards = [reward for _, _, reward in rollout(from_gymnasium(env), Q, seed=seed)]
        returns.append(sum(gamma**step * reward for step, reward in enumerate(rewards)))
    assert fmean(returns) == pytest.approx(optimal_return, abs=tolerance)


def test_is_optimal_accepts_nearly_converged_taxi_table_only_with_tolerance():
    world = convert_to_mdp(gymnasium.make("Taxi-v4"))
    Q, _ = q_learning(world, 5000, max_steps=200, seed=0)
    assert not is_optimal(world, Q)
    assert is_optimal(world, Q, tolerance=0.05)


def test_path_functions_accept_gymnasium_tables():
    lake = convert_to_mdp(gymnasium.make("FrozenLake-v1", success_rate=0.9), goals=[15])
    assert greedy_path(lake, value_iteration(lake)) == [0, 4, 8, 9, 13, 14, 15]

    path = shortest_path(convert_to_mdp(gymnasium.make("FrozenLake-v1", is_slippery=False)))
    assert len(path) - 1 == 6
    assert path[-1] == 15

    cliff = MDP(gymnasium.make("CliffWalking-v1").unwrapped.P, numpy.int64(36))
    for path in shortest_path(cliff), greedy_path(cliff, value_iteration(cliff)):
        assert json.loads(json.dumps(path)) == [36, *range(24, 36), 47]


def test_path_functions_reach_goal_in_slippery_gymnasium_tables():
    for rows, expected_path in (["SF", "HG"], [0, 1, 3]), (["SFG"], [0, 1, 2]):
        lake = convert_to_mdp(gymnasium.make("FrozenLake-v1", desc=rows))
        assert shortest_path(lake) == expected_path
        assert greedy_path(lake, value_iteration(lake)) == expected_path

    lake = convert_to_mdp(gymnasium.make("FrozenLake-v1"))
    assert greedy_path(lake, value_iteration(lake))[-1] == 15

    cliff = convert_to_mdp(gymnasium.make("CliffWalkingSlippery-v1"), goals=[47])
    assert len(shortest_path(cliff)) == 14


@pytest.mark.parametrize(
    "env_id, preset, actions",
    [
        ("FrozenLake-v1", "lake", ["left", "down", "right", "up"]),
        ("CliffWalking-v1", "cliff", ["up", "right", "down", "left"]),
    ],
)
def test_outcomes_of_presets_match_gymnasium(env_id, preset, actions):
    world = WORLDS[preset]()
    table = gymnasium.make(env_id).unwrapped.P
    for row, column in world.states():
        state_index = row * world.columns + column
        for action_index, action in enumerate(actions):
            expected = [
                (round(probability, 9), divmod(next_index, world.columns), reward, done)
                for probability, next_index, reward, done in table[state_index][action_index]
            ]
            actual = [
                (round(probability, 9), next_cell, reward, done)
                for probability, next_cell, reward, done in world.outcomes((row, column), action)
            ]
            assert sorted(actual) == sorted(expected)


# ==== from_gymnasium ==============================================================================


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_solves_wrapped_cliff_walking(learner):
    env = gymnasium.make("CliffWalking-v1")
    Q, _ = learner(from_gymnasium(env), 300, alpha=0.99, epsilon=0, seed=0)
    assert evaluate(convert_to_mdp(env), Q, gamma=1) == -13
    assert is_literal(Q)


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_learns_wrapped_blackjack_reproducibly(learner):
    env = make_wrapped_env("Blackjack-v1")
    Q, _ = learner(env, 60_000, alpha=make_inverse_time_decay(0.1, 10_000), gamma=1, seed=0)
    _, rewards = learner(env, 20_000, alpha=0, epsilon=0, Q=Q, seed=1)
    assert fmean(rewards) > -0.1  # The policy that always sticks has a return of about -0.18.
    stick, hit = range(2)
    assert Q[20, 10, 0][stick] > 0 > Q[20, 10, 0][hit]
    assert learner(env, 50, seed=2) == learner(env, 50, seed=2)


def test_q_learning_without_seed_preserves_env_seed():
    def sample_start_states():
        env = gymnasium.make("Taxi-v4")
        env.reset(seed=5)
        start_states = []
        for _ in range(5):
            Q, _ = q_learning(from_gymnasium(env), 1, max_steps=1)
            start_states.append(next(iter(Q)))
        return start_states

    assert sample_start_states() == sample_start_states()


def test_from_gymnasium_lists_all_actions_of_int8_space():
    env = gymnasium.make("FrozenLake-v1")
    env.action_space = spaces.Discrete(100, start=28, dtype=numpy.int8)
    assert from_gymnasium(env).actions == range(28, 128)


def test_from_gymnasium_converts_dict_observations_to_tuples():
    Q, _ = q_learning(from_gymnasium(DictObservationEnv()), 100, seed=0)
    states = [(("agent", (0, column)), ("target", (0, 3))) for column in range(3)]
    expected_steps = [(state, 1, -1) for state in states]
    assert rollout(from_gymnasium(DictObservationEnv()), Q) == expected_steps
    assert is_literal(Q)


def test_from_gymnasium_rejects_q_table_with_stringified_states():
    for make_env in DictObservationEnv, partial(gymnasium.make, "Blackjack-v1"):
        Q, _ = q_learning(from_gymnasium(make_env()), 50, seed=0)
        stringified_Q = {str(state): row for state, row in Q.items()}
        for consumer in rollout, lambda env, Q: sarsa(env, 1, Q=Q):
            assert consumer(from_gymnasium(make_env()), Q)
            with pytest.raises(ValueError, match="shares no state"):
                consumer(from_gymnasium(make_env()), stringified_Q)


def test_from_gymnasium_errors_name_the_required_wrapper():
    with pytest.raises(TypeError, match="from_gymnasium"):
        q_learning(gymnasium.make("FrozenLake-v1"))
    with pytest.raises(TypeError, match="Discrete actions"):
        from_gymnasium(gymnasium.make("Pendulum-v1"))
    with pytest.raises(TypeError, match="TransformObservation.*DiscretizeObservation"):
        from_gymnasium(gymnasium.make("CartPole-v1"))

    rounded_env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda observation: tuple(observation.round().tolist()), None
    )
    binned_env = gymnasium.wrappers.DiscretizeObservation(gymnasium.make("MountainCar-v0"), 8)
    for env in rounded_env, binned_env:
        Q, _ = q_learning(from_gymnasium(env), 5)
        assert is_literal(Q)


def test_from_gymnasium_accepts_observations_converted_as_error_advises():
    env = gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), numpy.round, None)
    with pytest.raises(TypeError, match="integer type") as exc_info:
        from_gymnasium(env)
    [advice] = re.findall(r"gymnasium\.wrappers.*None\)", str(exc_info.value))
    Q, _ = q_learning(from_gymnasium(eval(advice)), 5)
    assert is_literal(Q)


def test_q_learning_names_wrapper_for_gymnasium_env_with_actions_attribute():
    env = DictObservationEnv()
    env.actions = range(2)
    with pytest.raises(TypeError, match="hashable.* needs from_gymnasium"):
        q_learning(env)
    assert q_learning(from_gymnasium(env), 1)


@pytest.mark.parametrize("scalar_type", [float, numpy.float32, numpy.array])
def test_from_gymnasium_rejects_continuous_scalar_observations(scalar_type):
    def make_env(transform, space):
        env = gymnasium.make("FrozenLake-v1")
        return from_gymnasium(gymnasium.wrappers.TransformObservation(env, transform, space))

    box = spaces.Box(0, 1, shape=())
    for transform, space in [
        (lambda state: scalar_type(state / 16), box),
        (lambda state: {"x": scalar_type(state / 16)}, spaces.Dict(x=box)),
        (lambda state: (state, scalar_type(state / 16)), spaces.Tuple([spaces.Discrete(16), box])),
    ]:
        with pytest.raises(TypeError, match="observations must be discrete"):
            q_learning(make_env(transform, space), 1)
    Q, _ = q_learning(make_env(round, box), 1)  # as the error advises
    assert 0 in Q


# ==== Q-tables and policies from NumPy, pandas and JSON ===========================================

ARRAY_CONVERSIONS = {
    "float64": lambda Q: Q,
    "float32": lambda Q: Q.astype(numpy.float32),
    "nested_lists": lambda Q: Q.tolist(),
    "list_of_arrays": list,
    "defaultdict": lambda Q: defaultdict(lambda: numpy.zeros(4), zip(numpy.arange(16), Q)),
    "nan_masked": lambda Q: numpy.where(Q.max(axis=1, keepdims=True) > Q, numpy.nan, Q),
}

SHAPE_ERRORS = {
    "policy_as_grid": lambda Q: Q.argmax(1).reshape(4, 4),
    "policy_as_column": lambda Q: Q.argmax(1)[:, None],
    "policy_missing_state": lambda Q: Q.argmax(1)[1:],
    "transposed": lambda Q: Q.T,
    "rows_as_grid": lambda Q: Q.reshape(4, 4, 4),
    "missing_row": lambda Q: Q[1:],
    "flattened": lambda Q: Q.ravel(),
    "8x8_lake": lambda Q: numpy.tile(Q, (4, 1)),
    "csv_index_read_as_column": lambda Q: round_trip_csv(Q, pandas.read_csv).to_numpy(),
    "csv_header_read_as_row": lambda Q: round_trip_csv(
        Q, partial(numpy.loadtxt, delimiter=","), index=False
    ),
    "csv_row_read_as_header": lambda Q: round_trip_csv(
        Q, pandas.read_csv, index=False, header=False
    ).to_numpy(),
}


@pytest.mark.parametrize("convert", ARRAY_CONVERSIONS.values(), ids=ARRAY_CONVERSIONS)
def test_q_table_consumers_accept_numpy_q_table(lake, optimal_array, convert):
    assert is_optimal(lake, convert(optimal_array))
    assert not is_optimal(lake, convert(-optimal_array))
    assert evaluate(lake, convert(optimal_array)) == pytest.approx(LAKE_OPTIMAL_RETURN)
    assert greedy_policy(convert(optimal_array)) == dict(enumerate(optimal_array.argmax(axis=1)))

    copied_Q, rewards = train_until_optimal(sarsa, lake, Q=convert(optimal_array))
    assert rewards == []
    assert is_literal(copied_Q)

    env = make_wrapped_env("FrozenLake-v1")
    resumed_Q, _ = sarsa(env, 9, Q=convert(optimal_array))
    assert is_literal(resumed_Q)
    assert rollout(env, convert(optimal_array), seed=0) == rollout(env, copied_Q, seed=0)


@pytest.mark.parametrize("dtype", [int, numpy.int8, float])
def test_policy_consumers_accept_numpy_policy(lake, optimal_array, dtype):
    policy = optimal_array.argmax(axis=1).astype(dtype)
    assert is_optimal(lake, policy)
    assert not is_optimal(lake, numpy.zeros(16, dtype))
    env = make_wrapped_env("FrozenLake-v1")
    assert repr(rollout(env, policy, seed=0)) == repr(rollout(env, optimal_array, seed=0))


def test_evaluate_rejects_probability_array_with_valid_hint(lake, optimal_array):
    uniform_policy = numpy.full((16, 4), 0.25) * optimal_array.any(axis=1, keepdims=True)
    with pytest.raises(ValueError, match="lambda s: Q"):
        evaluate(lake, uniform_policy)
    expected_values = policy_values(lake, {}, epsilon=1)
    actual_values = policy_values(lake, lambda state: uniform_policy[state])
    assert actual_values == pytest.approx(expected_values)

    one_hot_policy = numpy.eye(4)[optimal_array.argmax(axis=1)]
    assert evaluate(lake, one_hot_policy) == evaluate(lake, optimal_array)


@pytest.mark.parametrize("dtype", [numpy.float64, numpy.float32])
@pytest.mark.parametrize("decimals", [2, 4, 5, 6, 15])
def test_evaluate_rejects_rounded_softmax(dtype, decimals):
    weights = numpy.exp(numpy.random.RandomState(0).randn(16, 4).astype(dtype))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    with pytest.raises(ValueError, match="probabilities"):
        evaluate(LakeWorld(), probabilities.round(decimals))


def test_is_optimal_rejects_incompatible_arrays(lake, optimal_array):
    for invalid_Q, message_pattern in (
        (optimal_array.astype(str), "numbers"),
        ((optimal_array, []), "rew"),
    ):
        with pytest.raises(TypeError, match=message_pattern):
            is_optimal(lake, invalid_Q)
    with pytest.raises(ValueError, match="shares no state"):
        is_optimal(WORLDS["lake"](), optimal_array)


@pytest.mark.parametrize("corrupt_shape", SHAPE_ERRORS.values(), ids=SHAPE_ERRORS)
def test_q_table_consumers_report_actual_and_expected_shape(optimal_array, corrupt_shape):
    invalid_array = corrupt_shape(optimal_array)
    message_pattern = rf"{re.escape(str(invalid_array.shape))}.*\(16, 4\).*ravel\(\)"
    invalid_tables = [invalid_array, invalid_array.tolist(), list(invalid_array)]
    for consumer, invalid_Q in product(iter_q_table_consumers(), invalid_tables):
        with pytest.raises(ValueError, match=message_pattern):
            consumer(invalid_Q)


def test_q_table_consumers_reject_json_and_dataframe_with_valid_hints(lake, optimal_array):
    json_Q = json.loads(json.dumps(dict(enumerate(optimal_array.tolist()))))
    dataframe = pandas.DataFrame(optimal_array)
    for consumer in iter_q_table_consumers():
        with pytest.raises(ValueError, match=r"shares no state.*\{0: \{0: "):
            consumer(json_Q)
        with pytest.raises(TypeError, match=r"to_numpy\(\)"):
            consumer(dataframe)
        consumer(dataframe.to_numpy())
    assert is_optimal(lake, {int(state): row for state, row in json_Q.items()})
    assert is_optimal(lake, dataframe.to_numpy())
    assert is_optimal(lake, dataframe.idxmax(axis=1)[::-1])
    assert is_optimal(lake, dataframe.iloc[::-1, ::-1].to_dict("index"))
    assert is_optimal(lake, dict(dataframe.iloc[:, ::-1].iterrows()))


def test_is_optimal_accepts_dataframe_of_own_table_converted_as_error_advises():
    world = convert_to_mdp(gymnasium.make("Taxi-v4"))
    dataframe = pandas.DataFrame.from_dict(value_iteration(world), orient="index")
    with pytest.raises(TypeError, match=re.escape("sort_index().to_numpy()")):
        is_optimal(world, dataframe)
    assert is_optimal(world, dataframe.sort_index().to_numpy())
    assert not is_optimal(world, dataframe.to_numpy())


def test_is_optimal_rejects_misindexed_lake_tables(lake, optimal_array):
    actions_from_1 = {state: dict(enumerate(row, 1)) for state, row in enumerate(optimal_array)}
    with pytest.raises(ValueError, match=r"action 4 in state 0, .* \[0, 1, 2, 3\]$"):
        is_optimal(lake, actions_from_1)
    with pytest.raises(ValueError, match="action 4 in state 0, .* transpose"):
        is_optimal(lake, pandas.DataFrame(optimal_array).to_dict())
    with pytest.raises(ValueError, match="has state 16, .* lacks state 0"):
        is_optimal(lake, dict(enumerate(optimal_array, 1)))


@pytest.mark.parametrize("terminal_state", [None, "terminal", 16])
def test_scoring_accepts_trained_lake_table_with_row_for_terminal_state(lake, terminal_state):
    Q, _ = train_until_optimal(q_learning, lake, seed=0)
    padded_Q = Q | {terminal_state: dict.fromkeys(range(4), 0.0)}
    for function in check_optimality, evaluate, policy_values:
        assert function(lake, padded_Q) == function(lake, Q)


def test_is_optimal_rejects_taxi_table_indexed_from_1():
    """Taxi's state 0 is unreachable, so a full table from 1 lacks no reachable state."""
    world = convert_to_mdp(gymnasium.make("Taxi-v4"))
    for Q in value_iteration(world), train_until_optimal(q_learning, world, seed=0)[0]:
        assert is_optimal(world, Q | {500: Q[1]})
        with pytest.raises(ValueError, match="has state 500, .* indices start at 0"):
            is_optimal(world, {state + 1: row for state, row in Q.items()})


def test_check_optimality_reports_nontermination_on_undiscounted_lake(lake):
    report = check_optimality(lake, greedy_policy(value_iteration(lake, 1)) | {0: 3}, gamma=1)
    assert report.reason.endswith("does not terminate from state 0")
    assert report.suboptimal_actions == ()


# ==== NumPy scalars ===============================================================================


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("env", [NumpyWorld(), NumpyEnv(), GridWorld(slip=numpy.float32(0.1))])
def test_learner_and_solver_return_only_builtin_types(learner, env):
    scalar = numpy.float32(0.9)
    settings = {"gamma": scalar, "epsilon": scalar, "initial": scalar, "seed": numpy.int8(1)}
    Q, rewards = learner(env, 9, alpha=lambda episode: scalar, **settings)
    assert is_literal(Q)
    assert is_literal(rewards)
    if isinstance(env, World):
        assert is_literal(value_iteration(env, gamma=scalar, epsilon=scalar))


def test_q_learning_rejects_swapped_numpy_reward_and_done():
    step = (0, numpy.bool_(False), numpy.float32(-1))
    env = NumpyEnv()
    env.step = lambda action: step
    world = NumpyWorld()
    world.outcomes = lambda state, action: [(1, *step)]
    for invalid_env in env, world:
        with pytest.raises(ValueError, match="done must be True or False"):
            q_learning(invalid_env)


def test_mdp_rejects_reset_result_and_array_as_start():
    env = gymnasium.make("FrozenLake-v1")
    for start in env.reset(), env.unwrapped.initial_state_distrib:
        with pytest.raises(TypeError, match="start must be one hashable value or {value: probab"):
            MDP(LAKE_TABLE, start)


def test_seed_treats_numpy_integer_as_int(capsys):
    def collect_seeded_results(seed):
        lake = WORLDS["lake"]()
        env = make_wrapped_env("Taxi-v4")
        Q, rewards = train_until_optimal(sarsa, lake, seed=seed)
        lake.seed(seed)
        env.seed(seed)
        play(lake, Q, seed=seed)
        steps = [lake.step("up") for _ in range(20)]
        return rewards, steps, env.reset(), rollout(lake, Q, seed=seed), capsys.readouterr().out

    expected = collect_seeded_results(3)
    assert collect_seeded_results(numpy.int8(3)) == expected
    assert collect_seeded_results(4) != expected


# ==== Pillow images ===============================================================================


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK"])
def test_from_image_reads_terrain_in_each_color_mode(image_path, mode):
    image = load_on_white_background(image_path).convert("RGB").convert(mode)
    assert GridWorld.from_image(image, 20).terrain == WORLDS["obstacles"]().terrain
    assert GridWorld.from_image(image, (20, 20), goal=(1, 2)).goals == {(1, 2)}


@pytest.mark.parametrize(
    "expected_kind, colors",
    [
        ("wall", ["navy", "saddlebrown", "darkgreen", "dimgray", "sienna"]),
        ("goal", ["red", "darkred", "crimson", "tomato", "orangered"]),
        (None, ["silver", "yellow", "lightblue", "tan", "pink"]),
    ],
)
def test_from_image_classifies_cells_by_color(expected_kind, colors):
    for color in colors:
        image = Image.new("RGB", (3, 1), "white")
        ImageDraw.Draw(image).point([(1, 0)], color)
        ImageDraw.Draw(image).point([(2, 0)], "red")
        assert GridWorld.from_image(image, (1, 3)).terrain.get((0, 1)) == expected_kind, color


def test_from_image_rejects_exif_rotation_with_valid_hint(image_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Display rotated 90 degrees clockwise.
    jpeg_path = image_path.with_suffix(".jpg")
    load_on_white_background(image_path).convert("RGB").rotate(90).save(jpeg_path, exif=exif)
    image = Image.open(jpeg_path)
    with pytest.raises(ValueError, match="rotation.*exif_transpose"):
        GridWorld.from_image(image, 20)
    world = GridWorld.from_image(ImageOps.exif_transpose(image), 20)
    assert world.terrain == WORLDS["obstacles"]().terrain


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_from_image_rejects_16_bit_image(tmp_path, suffix):
    path = tmp_path / f"map{suffix}"
    Image.fromarray(numpy.array([[65535, 5140]], "uint16")).save(path)
    with pytest.raises(ValueError, match="16-bit"):
        GridWorld.from_image(Image.open(path), (1, 2), goal=())


def draw_lines(*boxes):
    """Return a white image of 3 by 3 cells of 20 pixels, with a red goal and black boxes."""
    image = Image.new("RGB", (60, 60), "white")
    ImageDraw.Draw(image).rectangle((43, 43, 57, 57), "red")
    for box in boxes:
        ImageDraw.Draw(image).rectangle(box, "black")
    return image


@pytest.mark.parametrize("wall", [(19, 0, 20, 39), (0, 19, 39, 20)])
def test_from_image_rejects_walls_thinner_than_cell_with_valid_hint(wall):
    with pytest.raises(ValueError, match="thinner than a cell.* larger size"):
        GridWorld.from_image(draw_lines(wall), 3)
    assert GridWorld.from_image(draw_lines(wall), 60).terrain[20, 20] == "wall"


def test_from_image_accepts_ruled_grid_and_labels():
    vertical_lines = [(x, 0, x + 1, 59) for x in (19, 39)]
    horizontal_lines = [(0, y, 59, y + 1) for y in (19, 39)]
    label = (13, 7, 14, 13)
    for boxes in vertical_lines + horizontal_lines, [label]:
        assert GridWorld.from_image(draw_lines(*boxes), 3).terrain == {(2, 2): "goal"}


def draw_ruled_grid(line_color):
    """Return a white image of 10 by 10 cells of 20 pixels, with ruled lines and a red last cell."""
    image = Image.new("RGB", (200, 200), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((180, 180, 199, 199), "red")
    for offset in range(0, 200, 20):
        draw.line((offset, 0, offset, 199), line_color)
        draw.line((0, offset, 199, offset), line_color)
    return image


@pytest.mark.parametrize("line_color", ["black", "dimgray", "gray"])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_from_image_distinguishes_ruled_lines_from_thin_wall(line_color, image_format):
    def save_and_parse(image, side_length):
        file = io.BytesIO()
        image.resize((side_length, side_length)).save(file, image_format)
        return GridWorld.from_image(Image.open(file), 10)

    for side_length in 137, 168, 200, 333:
        assert save_and_parse(draw_ruled_grid(line_color), side_length).terrain == {(9, 9): "goal"}
        maze = draw_ruled_grid("silver")
        ImageDraw.Draw(maze).rectangle((99, 0, 101, 159), "black")
        with pytest.raises(ValueError, match=r"thinner than a cell, between \(\d, 4\)"):
            save_and_parse(maze, side_length)


def test_from_image_names_margin_with_valid_hint():
    image = ImageOps.expand(draw_ruled_grid("black"), 30, "white")
    with pytest.raises(ValueError, match="crop any margin"):
        GridWorld.from_image(image, 10)
    assert GridWorld.from_image(ImageOps.crop(image, 30), 10).terrain == {(9, 9): "goal"}


def test_from_image_rejects_size_as_width_and_height():
    image = Image.new("L", (120, 60), "white")
    with pytest.raises(ValueError, match=r"size is \(rows, columns\), got \(4, 2\).* \(2, 4\)"):
        GridWorld.from_image(image, (4, 2), goal=(1, 1))
    for size in (2, 4), (3, 2), 2:
        assert GridWorld.from_image(image, size, goal=(1, 1)).size == size


def test_from_image_requires_goal():
    with pytest.raises(ValueError, match="no goal"):
        GridWorld.from_image(Image.new("L", (9, 9), "white"), 3)


# ==== README examples =============================================================================

README_SCRIPTS = read_readme_scripts()


@pytest.mark.parametrize("script", README_SCRIPTS, ids=range(len(README_SCRIPTS)))
def test_readme_example_output_matches_its_comments(script, tmp_path):
    script_path = tmp_path / "example.py"
    script_path.write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, script_path], cwd=tmp_path, env=environment)
    print_calls = "".join(re.findall(r"print\(.*\n(?:#.*\n)*", script))
    expected_lines = re.findall("# (.*)", print_calls)
    assert expected_lines
    assert output.decode().splitlines() == expected_lines


def test_readme_array_conversion_preserves_optimality(optimal_array):
    conversion = re.search("^names = .*\ncells = .*", "".join(README_SCRIPTS), re.MULTILINE)
    namespace = {"Q": optimal_array}
    exec(conversion.group(), namespace)
    grid_Q = namespace["cells"]
    assert is_optimal(WORLDS["lake"](), grid_Q)
    assert evaluate(WORLDS["lake"](), grid_Q) == pytest.approx(LAKE_OPTIMAL_RETURN)


# ==== Animation in Jupyter and in a terminal ======================================================

ANIMATION_SCRIPT = """from gridrl import *
world = GridWorld((1, 3))
play(world, value_iteration(world), delay=0)
"""


def test_play_animates_in_jupyter_kernel():
    frames = [""]

    def record_output(message):
        if message["msg_type"] == "clear_output":
            frames.append("")
        frames[-1] += message["content"].get("text", "")

    with run_kernel(cwd=ROOT) as kernel:
        kernel.execute_interactive(ANIMATION_SCRIPT, output_hook=record_output, timeout=60)
    assert frames == [" A . G\n", " S A G\n", " S . A\nReached the goal in 2 steps.\n"]


def test_play_redraws_terminal_when_jupyter_is_only_imported():
    script = "import ipykernel, IPython.display\n" + ANIMATION_SCRIPT
    master_fd, terminal_fd = os.openpty()
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, stdout=terminal_fd, check=True)
    cursor_up = b"\x1b[1A"
    assert os.read(master_fd, 65536).count(cursor_up) == 2


# ==== Type annotations ============================================================================

DOCUMENTED_CALLS_SCRIPT = """from collections.abc import Mapping
import numpy
from gridrl import *

class KingGrid(GridWorld):
    moves = GridWorld.moves | {"up-left": (-1, -1)}

grid: KingGrid = KingGrid.from_text("S.G")
world = MDP([[[(1, 0, 0, True)]]], 0)
array = numpy.zeros((1, 1))
rows: list[list[float]] = [[0.0]]
mapping: Mapping[int, Mapping[int, float]] = {0: {0: 0.0}}
print(format_values(world, policy_values(world, lambda state: 0)))
worst: SuboptimalAction = check_optimality(world, array).suboptimal_actions[0]
"""
Q_TABLE_CALLS = """
q_learning(world, Q={Q}), sarsa(world, Q={Q}), Run(world, Q={Q}), greedy_policy({Q})
is_optimal(world, {Q}), check_optimality(world, {Q}), evaluate(world, {Q})
policy_values(world, {Q}), greedy_path(world, {Q}), rollout(world, {Q})
format_policy(world, {Q}), format_values(world, {Q})
play(world, {Q})
"""


def test_annotations_accept_documented_calls_and_reject_result_tuple():
    def run_mypy(script):
        command = [sys.executable, "-m", "mypy", "--strict", "-c", script]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    calls = [Q_TABLE_CALLS.format(Q=name) for name in ("array", "rows", "mapping", "[0]")]
    assert run_mypy(DOCUMENTED_CALLS_SCRIPT + "".join(calls)).startswith("Success")
    assert "[arg-type]" in run_mypy(DOCUMENTED_CALLS_SCRIPT + "is_optimal(world, sarsa(world))")


# ==== Installation ================================================================================

TYPED_SCRIPT = """from gridrl import *
class Coin(World):
    start = 0
    actions = ("stop", "toss")
    def outcomes(self, state: int, action: str) -> list[tuple[float, int, float, bool]]:
        return [(1.0, state, 0.0, True)]
Q, rewards = train_until_optimal(sarsa, Coin())
best_action: str = greedy_policy(Q)[0]
"""


@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_pip_install_provides_module_and_command(source, tmp_path):
    def run_in_venv(program, *arguments):
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    venv.create(tmp_path / "venv", with_pip=True)
    if source == "wheel":
        run_in_venv("pip", "wheel", ROOT)
        run_in_venv("pip", "install", *tmp_path.glob("*.whl"))
    elif source == "git":
        run_in_venv("pip", "install", f"git+{ROOT.as_uri()}")
    else:
        run_in_venv("pip", "install", "-e", ROOT)

    module_path = Path(run_in_venv("python", "-c", "import gridrl; print(gridrl.__file__)"))
    assert module_path.name == "gridrl.py"
    assert (module_path.parent == ROOT) == (source == "editable")

    report = run_in_venv("gridrl")
    assert "6 steps, the shortest" in report
    assert run_in_venv("python", "-m", "gridrl") == report

    mypy_command = [sys.executable, "-m", "mypy", "--strict", "--follow-untyped-imports"]
    mypy_command += ["--python-executable", "venv/bin/python", "-c", TYPED_SCRIPT]
    subprocess.run(mypy_command, cwd=tmp_path, check=True)
