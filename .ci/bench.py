"""Benchmark gridrl against hand-written loops, bettermdptools and its own last release.

Times are CPU seconds. The sides of a comparison run in interleaved rounds, and a speedup is the
baseline's median time divided by gridrl's, so above 1 gridrl is faster. Times include building the
world, unless a part's docstring says otherwise. A ratio varies by about 10% between runs. On a busy
host, the ratios on 100x100 grids can drop by up to half.

On a grid with walls, each cell is a wall with probability 0.2, and the goal is reachable. The
baseline loop is typical hand-written Q-learning or SARSA. Compiled libraries are many times faster
than both it and gridrl.

Some parts need other packages:

    pip install -r .ci/requirements.txt && pip install --no-deps bettermdptools
"""

import argparse
import platform
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # Import the working tree's gridrl.

import baselines
import custom_learners
import problems
from harness import (
    Harness,
    format_duration,
    measure_command,
    print_result,
    print_speedup,
    time_call,
)

import gridrl

LAST_RELEASE = "b717fcd"
LEARNER_NAMES = ("q_learning", "sarsa")
# max_size is odd for make_maze. With no time to train, a run stops at its first timeout check.
SMOKE_LIMITS = {"max_size": 11, "max_repeats": 1, "training_timeout": 0}


# ==== Step rate ===================================================================================


def benchmark_learners(harness):
    """Steps per second of q_learning and sarsa, against the baseline loop.

    Both sides run the same number of untruncated episodes at alpha 0.1, gamma 0.99 and epsilon 0.1.
    Only gridrl breaks ties at random. The 4x4 grid has no walls, and the others have.
    """

    def train_gridrl(learner_name, size, walls, episodes):
        learner = getattr(gridrl, learner_name)
        _, episode_returns = learner(gridrl.GridWorld(size, walls=walls), episodes, max_steps=10**9)
        return episode_returns

    def train_baseline(learner_name, size, walls, episodes):
        learner = getattr(baselines, learner_name)
        return learner(baselines.Grid(size, walls), episodes)

    for size, episodes, rounds in (4, 20_000, 9), (20, 2000, 9), (100, 250, 3):
        size = harness.limit_size(size)
        episodes = harness.limit_size(episodes)
        walls = problems.generate_walls(gridrl, size) if size > 4 else []
        for learner_name in LEARNER_NAMES:
            jobs = [
                partial(measure_step_rate, train, learner_name, size, walls, episodes)
                for train in (train_gridrl, train_baseline)
            ]
            gridrl_rate, baseline_rate = map(median, harness.run_interleaved(*jobs, rounds=rounds))
            label = f"{learner_name}, {size}x{size}, vs baseline loop"
            detail = f"{gridrl_rate / 1e6:.2f}M steps/s vs {baseline_rate / 1e6:.2f}M"
            print_result(label, f"{gridrl_rate / baseline_rate:.2f}x", detail)


def measure_step_rate(train, *arguments):
    """Return the steps per CPU second of train(*arguments), which returns the episode returns."""
    start_time = time.process_time()
    episode_returns = train(*arguments)
    seconds = time.process_time() - start_time
    # The last step's reward is 10 and every other's is -1, so n steps have a return of 11 - n.
    step_count = sum(11 - episode_return for episode_return in episode_returns)
    return step_count / seconds


def benchmark_manual_steps(harness):
    """Time of GridWorld.step divided by the baseline grid's, so lower is better.

    Both sides take the same million random actions on a grid without walls.
    """
    actions = random.Random(0).choices(baselines.ACTIONS, k=harness.limit_size(1_000_000))

    def replay_actions(make_env):
        env = make_env()
        env.reset()
        for action in actions:
            _, _, done = env.step(action)
            if done:
                env.reset()

    for size in map(harness.limit_size, (4, 12, 20, 100)):
        gridrl_seconds, baseline_seconds = harness.time_interleaved(
            partial(replay_actions, partial(gridrl.GridWorld, size)),
            partial(replay_actions, partial(baselines.Grid, size, [])),
        )
        label = f"manual steps, {size}x{size}, time / baseline grid's time"
        print_result(label, f"{gridrl_seconds / baseline_seconds:.2f}x")


# ==== Training until optimal ======================================================================


def benchmark_time_to_shortest_path(harness):
    """Time for Q-learning to learn a shortest path, against the baseline loop.

    The settings differ. train_until_optimal selects alpha 0.99 and epsilon 0, initializes Q with
    the highest optimal value, and truncates long episodes. The baseline uses epsilon 0.1,
    initializes Q with 0, and never truncates. It runs at gridrl's alpha, and also at its usual 0.1,
    where most of the speedup comes from the choice of settings.

    Only gridrl's time includes solving and optimality checks: the baseline's episode count is
    determined beforehand. Each figure is the median speedup over several grids with walls.
    """

    def train_gridrl(size, walls, seed):
        world = gridrl.GridWorld(size, walls=walls)
        gridrl.train_until_optimal(gridrl.q_learning, world, seed=seed)

    def train_baseline(size, walls, seed, alpha, episodes):
        random.seed(seed)
        baselines.q_learning(baselines.Grid(size, walls), episodes, alpha)

    cases = [(10, 15, 5), (20, 9, 3), (50, 3, 3)]
    for alpha, (size, map_count, rounds) in product((0.99, 0.1), cases):
        size = harness.limit_size(size)
        speedups = []
        for seed in range(harness.limit_repeats(map_count)):
            walls = problems.generate_walls(gridrl, size, seed=seed)
            episodes = count_baseline_episodes(size, walls, seed, alpha)
            gridrl_seconds, baseline_seconds = harness.time_interleaved(
                partial(train_gridrl, size, walls, seed),
                partial(train_baseline, size, walls, seed, alpha, episodes),
                rounds=rounds,
            )
            speedups.append(baseline_seconds / gridrl_seconds)
        label = f"time to shortest path, {size}x{size}, vs baseline loop at alpha {alpha}"
        detail = f"{min(speedups):.1f} to {max(speedups):.1f} over {len(speedups)} maps"
        print_result(label, f"{median(speedups):.1f}x", detail)


def count_baseline_episodes(size, walls, seed, alpha):
    """Return the number of episodes until the baseline's greedy path is a shortest path."""
    world = gridrl.GridWorld(size, walls=walls)
    shortest_length = len(gridrl.shortest_path(world))

    def has_shortest_path(Q):
        try:
            return len(gridrl.greedy_path(world, Q)) == shortest_length
        except gridrl.NoRouteError:
            return False

    random.seed(seed)
    env = baselines.Grid(size, walls)
    return len(baselines.q_learning(env, 10**6, alpha, should_stop=has_shortest_path))


def benchmark_stochastic_problems(harness):
    """Total time of train_until_optimal on 13 small problems and 3 seeds, against the release."""
    seeds = range(harness.limit_repeats(3))
    compare_training(harness, "stochastic problems", problems.STOCHASTIC_PROBLEMS, seeds)


def benchmark_slippery_grids(harness):
    """Time of train_until_optimal on large slippery grids, against the release.

    Each figure is a single run from seed 0. With hazards, another seed can take ten times as long.
    """
    for name, make_world, size, slip in [
        ("maze", problems.make_maze, 41, 0.2),
        ("with hazards", problems.make_hazard_grid, 40, 0.1),
        ("with walls", problems.make_walled_grid, 60, 0.2),
        ("with walls", problems.make_walled_grid, 100, 0.2),
    ]:
        size = harness.limit_size(size)
        factory = partial(make_world, size=size, slip=slip)
        compare_training(harness, f"{size}x{size} {name}, slip {slip}", [factory], seeds=[0])


def benchmark_custom_learners(harness):
    """Total time of train_until_optimal with double Q-learning and Monte Carlo, over 3 seeds."""
    world_factories = gridrl.WORLDS | {"8x8": partial(gridrl.GridWorld, 8)}
    for learner, world_names in [
        (custom_learners.double_q_learning, ["cliff", "windy", "lake"]),
        (custom_learners.monte_carlo_control, ["8x8", "windy"]),
    ]:
        for world_name in world_names:
            tally = Counter()
            for seed in range(harness.limit_repeats(3)):
                world = world_factories[world_name]()
                tally += measure_training(harness, gridrl, learner, world, seed)
            print_result(f"{learner.__name__}, {world_name}", "", format_tally(tally))


def compare_training(harness, label, world_factories, seeds):
    """Train each learner once per world and seed, interleaved with the release. Print totals."""
    for learner_name in LEARNER_NAMES:
        gridrl_tally = Counter()
        release_tally = Counter()
        for make_world, seed in product(world_factories, seeds):
            for module, tally in (gridrl, gridrl_tally), (harness.release, release_tally):
                learner = getattr(module, learner_name)
                tally.update(measure_training(harness, module, learner, make_world(module), seed))
        speedup = release_tally["seconds"] / gridrl_tally["seconds"]
        detail = f"{format_tally(gridrl_tally)} vs {format_tally(release_tally)}"
        print_result(f"{learner_name}, {label}, vs release", f"{speedup:.1f}x", detail)


def measure_training(harness, module, learner, world, seed):
    """Run train_until_optimal with its own settings, for at most harness.training_timeout seconds.

    Return a tally of one run. The time includes solving and optimality checks. It excludes building
    the world, and the final is_optimal call that decides whether the run passed.
    """

    def has_timed_out(Q, rewards):
        return len(rewards) % 100 == 0 and time.process_time() > deadline

    with warnings.catch_warnings(action="ignore"):
        start_time = time.process_time()
        deadline = start_time + harness.training_timeout
        Q, _ = module.train_until_optimal(learner, world, seed=seed, on_episode=has_timed_out)
        seconds = time.process_time() - start_time
    return Counter(runs=1, passed=int(module.is_optimal(world, Q)), seconds=seconds)


def format_tally(tally):
    return "{passed} of {runs} optimal in {seconds:.1f} s".format_map(tally)


# ==== Gymnasium ===================================================================================


def benchmark_gymnasium(harness):
    """Step rate of learning through from_gymnasium, as a percentage of the env's own step rate.

    The baseline replays the learner's actions on CliffWalking, with no learning.
    """
    import gymnasium

    make_env = partial(gymnasium.make, "CliffWalking-v1")
    episodes = harness.limit_size(2000)

    def train(learner, make_env):
        learner(gridrl.from_gymnasium(make_env()), episodes, alpha=0.5, seed=0)

    def record_actions(learner):
        actions = []

        def record_action(action):
            actions.append(action)
            return action

        train(learner, lambda: gymnasium.wrappers.TransformAction(make_env(), record_action, None))
        return actions

    def replay_actions(actions):
        env = make_env()
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, _, _ = env.step(action)
            if terminated:
                env.reset()

    for learner_name in LEARNER_NAMES:
        learner = getattr(gridrl, learner_name)
        training_seconds, replay_seconds = harness.time_interleaved(
            partial(train, learner, make_env), partial(replay_actions, record_actions(learner))
        )
        label = f"{learner_name}, CliffWalking, step rate / env's step rate"
        print_result(label, f"{replay_seconds / training_seconds:.0%}")


def benchmark_taxi(harness):
    """Time to learn Taxi as an MDP, against the same number of episodes through from_gymnasium.

    Both sides use the same settings. Only the MDP's time includes solving and optimality checks.
    """
    import gymnasium

    # max_steps is Gymnasium's time limit. The other settings are those train_until_optimal selects.
    settings = {"alpha": 0.99, "epsilon": 0, "initial": 20, "max_steps": 200, "seed": 0}

    def train_on_mdp():
        env = gymnasium.make("Taxi-v4").unwrapped
        world = gridrl.MDP(env.P, dict(enumerate(env.initial_state_distrib)))
        return gridrl.train_until_optimal(gridrl.q_learning, world, **settings)

    def train_on_wrapper(episodes):
        gridrl.q_learning(gridrl.from_gymnasium(gymnasium.make("Taxi-v4")), episodes, **settings)

    _, episode_returns = train_on_mdp()
    episodes = harness.limit_size(len(episode_returns))
    seconds = harness.time_interleaved(train_on_mdp, partial(train_on_wrapper, episodes))
    print_speedup("Taxi as an MDP, vs from_gymnasium", *seconds, note=f"{episodes} episodes")


def benchmark_q_table_validation(harness):
    """Time per call of functions that validate a Q-table, on Taxi, against the release.

    The times exclude building the env.
    """
    import gymnasium
    import numpy

    taxi = gymnasium.make("Taxi-v4")
    table = taxi.unwrapped.P
    start_distribution = dict(enumerate(taxi.unwrapped.initial_state_distrib))
    optimal_Q = gridrl.value_iteration(gridrl.MDP(table, start_distribution))
    optimal_array = numpy.array([list(optimal_Q[state].values()) for state in table])
    q_tables = {"dict": optimal_Q, "array": optimal_array}
    env_factories = {
        "from_gymnasium": lambda module: module.from_gymnasium(taxi),
        "MDP": lambda module: module.MDP(table, start_distribution),
        "MDP with one start": lambda module: module.MDP(table, 328),
    }
    call_count = harness.limit_repeats(200)

    def call_repeatedly(function, env, Q, **options):
        for _ in range(call_count):
            function(env, Q, **options)

    for function_name, options, env_names in [
        ("rollout", {"seed": 0}, ["from_gymnasium", "MDP", "MDP with one start"]),
        ("evaluate", {}, ["MDP", "MDP with one start"]),
    ]:
        for env_name, (q_format, Q) in product(env_names, q_tables.items()):
            jobs = []
            for module in gridrl, harness.release:
                function = getattr(module, function_name)
                env = env_factories[env_name](module)
                jobs.append(partial(call_repeatedly, function, env, Q, **options))
            gridrl_seconds, release_seconds = harness.time_interleaved(*jobs, rounds=9)
            label = f"{function_name}, Q as {q_format}, {env_name}, vs release"
            print_speedup(label, gridrl_seconds / call_count, release_seconds / call_count)


# ==== Dynamic programming =========================================================================

MDP_TIMING_SCOPES = ("with MDP()", "solve only")  # labels for MDPTiming's fields


class MDPTiming(NamedTuple):
    total_seconds: float  # MDP(table, 0) and the call
    call_seconds: float


def benchmark_solver(harness):
    """Time of value_iteration and policy_values, against bettermdptools and the release.

    Against bettermdptools, both sides use gamma 0.99, but the stop criteria differ. gridrl stops
    at a relative error of 1e-6, and bettermdptools when no value changes by 1e-6 in a sweep.
    """
    for size, slip in (100, 0), (200, 0), (100, 0.2):
        compare_grid_solvers(harness, harness.limit_size(size), slip)
    for has_walls in False, True:
        compare_policy_values(harness, harness.limit_size(100), has_walls)
    compare_random_mdp_with_baseline(harness, harness.limit_size(1000))
    for state_count, gamma, termination_probability, rounds in [
        (1000, 0.99, 0, 3),
        (1000, 0.999, 0, 1),
        (1000, 0.9999, 0, 1),
        (1000, 1, 0.001, 1),
        (10_000, 0.99, 0, 1),
    ]:
        state_count = harness.limit_size(state_count)
        compare_random_mdp_with_release(
            harness, state_count, gamma, termination_probability, rounds
        )


def compare_grid_solvers(harness, size, slip):
    """Time value_iteration against bettermdptools. Each side builds its own transition model.

    Cells that cannot reach the goal become walls: they would cost bettermdptools many more sweeps.
    """
    walls = problems.generate_connected_walls(gridrl, size)

    def solve_with_gridrl():
        return gridrl.value_iteration(gridrl.GridWorld(size, walls=walls, slip=slip), 0.99)

    solve_with_baseline = partial(baselines.solve_grid, size, walls, slip)
    agreement = format_agreement(solve_with_gridrl(), *solve_with_baseline())
    seconds = harness.time_interleaved(solve_with_gridrl, solve_with_baseline)
    label = f"value_iteration, {size}x{size}, slip {slip}, vs bettermdptools"
    print_speedup(label, *seconds, note=agreement)


def compare_policy_values(harness, size, has_walls):
    """Time policy_values of the uniform policy on a slippery grid."""
    walls = problems.generate_walls(gridrl, size) if has_walls else []

    def evaluate_uniform_policy(module):
        module.policy_values(module.GridWorld(size, walls=walls, slip=0.2), {}, epsilon=1)

    jobs = [partial(evaluate_uniform_policy, module) for module in (gridrl, harness.release)]
    label = (
        f"policy_values, uniform policy, {size}x{size}, {len(walls)} walls, slip 0.2, vs release"
    )
    print_speedup(label, *harness.time_interleaved(*jobs, rounds=3))


def compare_random_mdp_with_baseline(harness, state_count):
    """Time value_iteration against bettermdptools, given the same table of a random MDP.

    bettermdptools converts the table to arrays as it solves, so both rows use its total time. Its
    stop criterion allows an error of about 1e-4 at this gamma, which limits the agreement.
    """
    table = problems.generate_garnet_table(state_count)
    Q = gridrl.value_iteration(gridrl.MDP(table, 0), 0.99)
    agreement = format_agreement(Q, baselines.solve_table(table), range(state_count))
    gridrl_samples, baseline_samples = harness.run_interleaved(
        partial(time_mdp_call, gridrl, table, "value_iteration", gamma=0.99),
        partial(time_call, partial(baselines.solve_table, table)),
    )
    label = f"random MDP, {state_count:,} states, gamma 0.99"
    for scope, seconds in zip(MDP_TIMING_SCOPES, compute_median_timing(gridrl_samples)):
        row_label = f"{label}, {scope}, vs bettermdptools"
        print_speedup(row_label, seconds, median(baseline_samples), note=agreement)


def compare_random_mdp_with_release(harness, state_count, gamma, termination_probability, rounds):
    """Time value_iteration on a random MDP against the release, with and without MDP(table, 0).

    The table has 4 actions with 5 successors each. It is generated once, outside the timing.
    """
    table = problems.generate_garnet_table(state_count, 4, termination_probability)
    timings = time_mdp_call_interleaved(harness, rounds, table, "value_iteration", gamma=gamma)
    label = f"random MDP, {state_count:,} states, gamma {gamma}"
    if termination_probability:
        label += f", P(done) {termination_probability}"
    for scope, gridrl_seconds, release_seconds in zip(MDP_TIMING_SCOPES, *timings):
        print_speedup(f"{label}, {scope}, vs release", gridrl_seconds, release_seconds)


def benchmark_mdp_shapes(harness):
    """Time of the solver's functions on other transition graphs, against the release.

    Gamma is 0.99. evaluate is given the uniform policy, and is_optimal the optimal Q-table. The
    times exclude MDP(table, 0). The slowest MDP, the large one with 50 actions, gets one round.
    """
    table_generators = {
        "stochastic chain": problems.generate_chain_table,
        "tree": problems.generate_tree_table,
        "nearly disconnected blocks": problems.generate_block_table,
        "50 actions": partial(problems.generate_garnet_table, action_count=50),
        "periodic cycle": problems.generate_cycle_table,
    }
    for shape, state_count in product(table_generators, (100, 3000)):
        rounds = 1 if (shape, state_count) == ("50 actions", 3000) else 5
        table = table_generators[shape](harness.limit_size(state_count))
        optimal_Q = gridrl.value_iteration(gridrl.MDP(table, 0))
        for function_name, options in [
            ("value_iteration", {}),
            ("evaluate", {"Q": {}, "epsilon": 1}),
            ("is_optimal", {"Q": optimal_Q}),
        ]:
            timings = time_mdp_call_interleaved(harness, rounds, table, function_name, **options)
            label = f"{function_name}, {shape}, {len(table):,} states, vs release"
            print_speedup(label, *(timing.call_seconds for timing in timings))


def benchmark_optimality_report(harness):
    """Time of check_optimality divided by is_optimal's, so lower is better.

    Both get the same policy, with a random action in each cell of a grid with slip 0.2 and no
    walls. The times exclude building the world. The largest grid takes several minutes.
    """
    rng = random.Random(0)
    for size, rounds in (60, 5), (190, 1), (316, 1):
        size = harness.limit_size(size)
        world = gridrl.GridWorld(size, slip=0.2)
        policy = {cell: rng.choice(world.actions) for cell in world.states()}
        report_seconds, verdict_seconds = harness.time_interleaved(
            partial(gridrl.check_optimality, world, policy),
            partial(gridrl.is_optimal, world, policy),
            rounds=rounds,
        )
        label = f"check_optimality, {size}x{size}, time / is_optimal's time"
        detail = f"{format_duration(report_seconds)} vs {format_duration(verdict_seconds)}"
        print_result(label, f"{report_seconds / verdict_seconds:.2f}x", detail)


def time_mdp_call_interleaved(harness, rounds, table, function_name, **options):
    """Return the median MDPTiming of gridrl, and of the release."""
    jobs = [
        partial(time_mdp_call, module, table, function_name, **options)
        for module in (gridrl, harness.release)
    ]
    return [compute_median_timing(runs) for runs in harness.run_interleaved(*jobs, rounds=rounds)]


def time_mdp_call(module, table, function_name, **options):
    """Time one of module's functions on a new MDP, so that no round can reuse a cached result."""
    start_time = time.process_time()
    world = module.MDP(table, 0)
    call_seconds = time_call(partial(getattr(module, function_name), world, **options))
    return MDPTiming(time.process_time() - start_time, call_seconds)


def compute_median_timing(timings):
    return MDPTiming(*map(median, zip(*timings)))


def format_agreement(Q, baseline_V, state_indices):
    """Report the largest absolute difference between Q's state values and baseline_V."""
    max_difference = max(
        abs(max(row.values()) - baseline_V[state_indices[state]]) for state, row in Q.items()
    )
    return f"values agree to {max_difference:.0e}"


# ==== Command line, and other features ============================================================


def benchmark_command_line(harness):
    """CPU time and peak memory of the command line on large maps, from a single run each."""

    def measure_on_map(map_text, *flags):
        with tempfile.TemporaryDirectory() as temp_directory:
            map_path = Path(temp_directory, "map.txt")
            map_path.write_text(map_text)
            return measure_command(map_path, *flags)

    size = harness.limit_size(100)
    seconds, megabytes = measure_on_map(problems.generate_map_text(gridrl, size, size))
    label = f"both learners until optimal, {size}x{size}"
    print_result(label, format_duration(seconds), f"{megabytes:.0f} MB")

    small_shape = map(harness.limit_size, (342, 607))
    small_seconds, _ = measure_on_map(problems.generate_map_text(gridrl, *small_shape), "--exact")
    row_count, column_count = map(harness.limit_size, (1080, 1920))
    map_text = problems.generate_map_text(gridrl, row_count, column_count)
    seconds, megabytes = measure_on_map(map_text, "--exact")
    label = f"--exact, {column_count}x{row_count}, time / time on a tenth of the cells"
    detail = f"{format_duration(seconds)}, {megabytes:.0f} MB"
    print_result(label, f"{seconds / small_seconds:.1f}x", detail)

    size = harness.limit_size(300)
    map_text = problems.format_map(gridrl.GridWorld(size))
    seconds, megabytes = measure_on_map(map_text, "--exact", "--slip=0.2", "--gamma=0.99")
    baseline_seconds = time_call(partial(baselines.solve_grid, size, walls=[], slip=0.2))
    label = f"--exact --slip, {size}x{size} without walls, time / bettermdptools' time"
    detail = f"{format_duration(seconds)}, {megabytes:.0f} MB"
    print_result(label, f"{seconds / baseline_seconds:.2f}x", detail)


def benchmark_features(harness):
    """Time of each remaining feature at two sizes, against the release, to detect regressions.

    Only the q_learning and from_text rows include building the world.
    """
    episodes = harness.limit_size(200)
    for size in map(harness.limit_size, (10, 100)):
        gridrl_jobs = make_feature_jobs(gridrl, size, episodes)
        release_jobs = make_feature_jobs(harness.release, size, episodes)
        for name in gridrl_jobs:
            seconds = harness.time_interleaved(gridrl_jobs[name], release_jobs[name], rounds=3)
            print_speedup(f"{size**2:,} cells: {name}, vs release", *seconds)


def make_feature_jobs(module, size, episodes):
    """Return {name: job} for one gridrl module, on worlds of about size**2 states."""
    state_count = size**2
    max_steps = 1000
    rng = random.Random(0)
    make_grid = partial(module.GridWorld.from_text, problems.generate_map_text(gridrl, size, size))
    doors = problems.generate_doors(state_count, rng)
    make_rooms = partial(module.Rooms, doors, start=0, goal=state_count)
    make_ring = partial(problems.define_ring_world(module), state_count)
    Q = module.value_iteration(make_grid())
    policy = module.greedy_policy(Q)
    cell_rewards = {cell: -rng.randint(1, 9) for cell in Q}
    random_start_grid = make_grid(random_start=True)

    def train(make_world, **options):
        module.q_learning(make_world(**options), episodes, max_steps=max_steps, seed=0)

    def reset_repeatedly():
        for _ in range(100):
            random_start_grid.reset()

    def roll_out_repeatedly():
        for _ in range(20):
            module.rollout(random_start_grid, Q)

    solve = module.value_iteration
    training = f"q_learning, {episodes * max_steps:,} steps"
    return {
        training: partial(train, make_grid, terminal=False),
        f"{training}, slip 0.2": partial(train, make_grid, terminal=False, slip=0.2),
        f"{training}, mask": partial(train, make_grid, terminal=False, mask=True),
        f"{training}, Rooms": partial(train, make_rooms, terminal=False),
        f"{training}, World subclass": partial(train, make_ring),
        "100 resets, random starts": reset_repeatedly,
        "20 rollouts, random starts": roll_out_repeatedly,
        "from_text": make_grid,
        "shortest_path": partial(module.shortest_path, make_grid()),
        "shortest_path, slip 0.2": partial(module.shortest_path, make_grid(slip=0.2)),
        "shortest_path, Rooms": partial(module.shortest_path, make_rooms()),
        "greedy_path": partial(module.greedy_path, make_grid(), Q),
        "greedy_path, policy": partial(module.greedy_path, make_grid(), policy),
        "greedy_path, slip 0.2": partial(module.greedy_path, make_grid(slip=0.2), Q),
        "evaluate": partial(module.evaluate, make_grid(), Q),
        "evaluate, slip 0.2": partial(module.evaluate, make_grid(slip=0.2), Q),
        "evaluate, uniform policy, gamma 1": partial(
            module.evaluate, make_grid(), Q, gamma=1, epsilon=1
        ),
        "is_optimal, slip 0.2": partial(module.is_optimal, make_grid(slip=0.2), Q),
        "value_iteration, cell rewards": partial(solve, make_grid(rewards=cell_rewards)),
        "value_iteration, gamma 1, slip 0.2": partial(solve, make_grid(slip=0.2), gamma=1),
        "value_iteration, epsilon 0.1": partial(solve, make_grid(), epsilon=0.1),
        "value_iteration, Rooms": partial(solve, make_rooms()),
        "value_iteration, World subclass": partial(solve, make_ring()),
        "format_policy": partial(module.format_policy, make_grid(), Q),
        "format_values": partial(module.format_values, make_grid(), Q),
        "format_curves": partial(module.format_curves, {"a": range(100 * state_count)}),
    }


# ==== Entry point =================================================================================

PARTS = {
    function.__name__.removeprefix("benchmark_"): function
    for function in (
        benchmark_learners,
        benchmark_manual_steps,
        benchmark_time_to_shortest_path,
        benchmark_stochastic_problems,
        benchmark_slippery_grids,
        benchmark_custom_learners,
        benchmark_gymnasium,
        benchmark_taxi,
        benchmark_q_table_validation,
        benchmark_solver,
        benchmark_mdp_shapes,
        benchmark_optimality_report,
        benchmark_command_line,
        benchmark_features,
    )
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", choices=PARTS, metavar="PART", help="%(choices)s (default: all)"
    )
    parser.add_argument(
        "--release",
        default=LAST_RELEASE,
        metavar="COMMIT",
        help="the commit whose gridrl.py is the release baseline (default: %(default)s)",
    )
    parser.add_argument(
        "--smoke",
        action="store_true",
        help="run each part once at a tiny size, to test the benchmark; ignore the figures",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    limits = SMOKE_LIMITS if arguments.smoke else {}
    harness = Harness(arguments.release, **limits)
    print(f"Python {platform.python_version()}, {platform.machine()}, release {arguments.release}")
    for name in arguments.parts or PARTS:
        print(f"\n{name}")
        PARTS[name](harness)


if __name__ == "__main__":
    main()
