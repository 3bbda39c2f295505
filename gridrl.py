# gridrl 7.1.0. Copyright (c) 2027 The gridrl authors. SPDX-License-Identifier: MIT
"""Tabular reinforcement learning: Q-learning and SARSA, and an exact solver that checks them.

>>> world = GridWorld.from_text('''
...     S.#
...     #.G
... ''')
>>> Q, rewards = q_learning(world, seed=0)
>>> greedy_path(world, Q)
[(0, 0), (0, 1), (1, 1), (1, 2)]
>>> is_optimal(world, Q)
True

The data model uses built-in types:

    state    any hashable; on a grid, a cell: (row, column) from the top left
    action   any hashable; on a grid, "up", "down", "left" or "right"
    outcome  one transition: (probability, next_state, reward, done)
    Q        a Q-table, {state: {action: value}}, with a row for each visited state
    policy   {state: action}; a function that acts greedily on a Q-table also accepts a policy
    rewards  a list of the undiscounted return of each episode
    env      an environment: actions, reset() -> state, step(action) -> (next_state, reward, done)
    world    an env with a known transition model, a Markov decision process (MDP): see World

Where states or actions are indices from 0, a list or an array may replace a dict as input. It must
have the world's shape: (states, actions) for a Q-table, and (states,) for a policy.

Part one is the reference, to be read from the top: temporal-difference (TD) control, environments,
greedy policies and paths, dynamic programming, and policy rendering. Its citations are to Sutton &
Barto, Reinforcement Learning: An Introduction, 2nd edition. Part two is the implementation: policy
evaluation, the optimality check, training until optimal, built-in worlds, environment adapters,
solver internals, parsing, validation, rendering, and the command line.
"""

import math
import os
import reprlib
import sys
import time
import warnings
from array import array
from bisect import bisect, bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from heapq import heappop, heappush
from itertools import accumulate, chain, count, cycle, islice, pairwise, product, zip_longest
from math import inf
from numbers import Integral, Real
from operator import index, itemgetter, length_hint
from random import Random
from typing import Any, NamedTuple, NoReturn, Protocol, Self, TypedDict, TypeGuard, cast
from weakref import ref
lazy import argparse
lazy import csv
lazy import inspect
lazy import json
lazy import re
lazy import shutil
lazy import statistics
lazy import textwrap

__version__ = "7.1.0"
__all__ = [
    "q_learning", "sarsa", "Run", "greedy_policy", "rollout", "from_gymnasium",
    "World", "GridWorld", "Rooms", "MDP", "WORLDS", "MAX_CELLS", "MAX_STATES",
    "shortest_path", "greedy_path", "NoRouteError",
    "value_iteration", "evaluate", "policy_values", "train_until_optimal",
    "is_optimal", "check_optimality", "OptimalityReport", "SuboptimalAction",
    "format_policy", "format_values", "format_curves", "play",
]  # fmt: skip

type State = Any
type Action = Any
type Cell = tuple[int, int]
type Row = dict[Action, float]
type Table = dict[State, Row]
type Policy = dict[State, Action]
type TableLike = Mapping[State, Any] | list[Any] | _ArrayLike  # a Q-table or a policy, as input
type Rate = float | Callable[[int], float]  # a constant, or a schedule over the episode index
type EpisodeCallback = Callable[[Table, list[float]], object]  # called with Q, rewards
type Result = tuple[Table, list[float]]  # Q, rewards
type Step = tuple[State, float, bool]  # next_state, reward, done
type Outcome = tuple[float, State, float, bool]  # probability, next_state, reward, done
type OutcomesByAction = dict[Action, Sequence[Outcome]]
type Model = dict[State, OutcomesByAction]  # a transition model

MAX_CELLS = 4_000_000  # in a grid, or in a path search
MAX_STATES = 300_000  # in a world to be solved
_MAX_SWEEPS = 10_000  # in value iteration
_NEGATIVE_INFINITY = -inf  # Negating inf at every step would slow the learners by 3%.


# ==== TD control ==================================================================================


def q_learning(
    env: Any,
    episodes: int = 500,
    alpha: Rate = 0.1,
    gamma: float | None = None,
    epsilon: Rate = 0.1,
    *,
    seed: int | None = None,
    max_steps: int = 10_000,
    initial: float = 0.0,
    Q: TableLike | None = None,
    on_episode: EpisodeCallback | None = None,
) -> Result:
    """Off-policy TD control with an epsilon-greedy behavior policy (Sutton & Barto, 6.5).

        Q(S, A) += alpha * (R + gamma * max Q(S', a) - Q(S, A))

    Return Q and rewards. It is model-free: it learns only from the steps that it takes in env.

    alpha       the learning rate, from 0 to 1, or a schedule: a function of the episode index
    gamma       the discount factor, from 0 to 1; by default world.gamma, or 0.99 for another env
    epsilon     the probability of a uniformly random action; like alpha, a constant or a schedule
    seed        reproduces the whole run, including a world's transitions and start states
    max_steps   the step count at which an episode is truncated
    initial     the initial Q-value; a high one (optimistic initialization) drives exploration
    Q           a Q-table to resume from; it is copied, without its illegal actions
    on_episode  called with Q and rewards after each episode; it returns True to stop training

    An env may also define legal_actions(state) if its actions depend on the state, seed(n) if it is
    stochastic, and an attribute `truncated` that is true when `done` means truncation.
    """
    run = Run(env, episodes, alpha, gamma, epsilon, seed, max_steps, initial, Q, on_episode)
    env, Q, gamma = run.env, run.Q, run.gamma
    for alpha, epsilon in run.episodes():  # the schedules' values for this episode
        state = env.reset()
        run.row(state)  # Initialize Q[state] on the first visit.
        episode_return = 0.0
        for _ in range(max_steps):
            action = run.choose(Q[state], epsilon)
            next_state, reward, done = env.step(action)
            episode_return += reward
            # The TD target does not bootstrap on termination. A truncated step still bootstraps.
            if done and not env.truncated:
                target = reward
            else:
                target = reward + gamma * max(run.row(next_state).values())
            Q[state][action] += alpha * (target - Q[state][action])
            if done:
                break
            state = next_state
        run.rewards.append(episode_return)
    return Q, run.rewards


def sarsa(
    env: Any,
    episodes: int = 500,
    alpha: Rate = 0.1,
    gamma: float | None = None,
    epsilon: Rate = 0.1,
    *,
    seed: int | None = None,
    max_steps: int = 10_000,
    initial: float = 0.0,
    Q: TableLike | None = None,
    on_episode: EpisodeCallback | None = None,
) -> Result:
    """On-policy TD control with an epsilon-greedy policy (Sutton & Barto, 6.4).

        Q(S, A) += alpha * (R + gamma * Q(S', A') - Q(S, A))

    A' is selected before the update and then taken. The parameters and result are q_learning's.
    """
    run = Run(env, episodes, alpha, gamma, epsilon, seed, max_steps, initial, Q, on_episode)
    env, Q, gamma = run.env, run.Q, run.gamma
    for alpha, epsilon in run.episodes():
        state = env.reset()
        action = run.choose(run.row(state), epsilon)
        episode_return = 0.0
        for _ in range(max_steps):
            next_state, reward, done = env.step(action)
            episode_return += reward
            if done and not env.truncated:
                target = reward
            else:
                next_action = run.choose(run.row(next_state), epsilon)
                target = reward + gamma * Q[next_state][next_action]
            Q[state][action] += alpha * (target - Q[state][action])
            if done:
                break
            state, action = next_state, next_action
        run.rewards.append(episode_return)
    return Q, run.rewards


class Run:
    """All of a learner except its update rule. Begin yours with `run = Run(env, **settings)`.

    The parameters are q_learning's. A learner uses the three methods and these attributes:

    env        the environment to reset and step, in place of the given one; it has `truncated`
    Q          the Q-table
    rewards    the list to append each episode's return to
    random     a seeded random.Random, for any other sampling that the update rule needs
    gamma, max_steps
    """

    def __init__(
        self, env: Any, episodes: int = 500, alpha: Rate = 0.1, gamma: float | None = None,
        epsilon: Rate = 0.1, seed: int | None = None, max_steps: int = 10_000, initial: float = 0.0,
        Q: TableLike | None = None, on_episode: EpisodeCallback | None = None,
    ) -> None:  # fmt: skip
        rates = zip(_iter_schedule("alpha", alpha), _iter_schedule("epsilon", epsilon))
        self._rates_by_episode = islice(rates, _validate_int("episodes", episodes, 0))
        self.gamma = _resolve_gamma(env, gamma)
        self.max_steps = _validate_int("max_steps", max_steps, 1)
        self._initial_q_value = _validate_float("initial", initial)
        self.random = Random(_validate_seed(seed))
        self._sample_uniform = self.random.random  # from 0 to 1
        self.env = _wrap_env(env)
        self._on_episode = _wrap_callback(on_episode, self.env)
        self.Q: Table = {}
        self.rewards: list[float] = []
        if seed is not None:
            # If env reused the learner's seed, transitions and exploration would be correlated.
            self.env.seed(self.random.getrandbits(32))
        for state, row in _copy_initial_q_table(self.env.source, Q).items():
            name = f"a value in Q[{state!r}]"
            self.row(state).update({action: _validate_float(name, row[action]) for action in row})

    def episodes(self) -> Iterator[tuple[float, float]]:
        """Yield alpha and epsilon for each episode. Stop early if on_episode returns True."""
        for rates in self._rates_by_episode:
            yield rates
            if self._on_episode and self._on_episode(self.Q, self.rewards):
                break
        self.env.check_world_unchanged()

    def row(self, state: State) -> Row:
        """Return Q[state]. On the first visit, give each legal action the initial Q-value."""
        try:
            return self.Q[state]
        except KeyError:
            row = dict.fromkeys(_require_legal_actions(self.env, state), self._initial_q_value)
            self.Q[_convert_to_builtin(state)] = row
            return row

    def choose(self, row: Row, epsilon: float) -> Action:
        """Select an action from a row of Q, epsilon-greedy, and break ties uniformly at random."""
        if self._sample_uniform() < epsilon:
            return [*row][int(self._sample_uniform() * len(row))]
        best_value = _NEGATIVE_INFINITY
        tie_count = 0.0
        for action in row:
            value = row[action]
            if value > best_value:
                best_action = action
                best_value = value
                tie_count = 1.0
            elif value == best_value:
                # Reservoir sampling: the n-th tied action wins with probability 1 / n.
                tie_count += 1.0
                if self._sample_uniform() * tie_count < 1.0:
                    best_action = action
        return best_action


# ==== Environments ================================================================================


class World:
    """An environment with a known transition model, which can be solved as well as learned.

    A subclass need not call __init__, and defines:

    start     a state, or a start distribution: a dict {state: probability}
    actions   the legal actions; or override legal_actions if they depend on the state
    outcomes  the transition model, which must not change during a run
    gamma     the discount factor for learning, solving and the optimality check
    goals     optionally, the states that paths end at and that a policy is expected to reach

    A copy of a world steps independently of the original.

    >>> class Coin(World):
    ...     start, actions, gamma = 0, ("stop", "toss"), 1
    ...
    ...     def outcomes(self, heads, action):
    ...         if action == "stop" or heads == 2:
    ...             return [(1, heads, 3**heads, True)]
    ...         return [(0.5, heads + 1, 0, False), (0.5, 0, 0, True)]
    >>> value_iteration(Coin())[0]
    {'stop': 1.0, 'toss': 2.25}
    """

    start: State
    actions: Sequence[Action]
    gamma: float = 0.99
    goals: Collection[State] = frozenset()
    truncated = False
    _seeded = False
    _ended = False

    def outcomes(self, state: State, action: Action) -> Iterable[Outcome]:
        """List every transition as (probability, next_state, reward, done). Do not sample one."""
        raise NotImplementedError(f"{type(self).__name__} must define outcomes(state, action)")

    def legal_actions(self, state: State) -> Iterable[Action]:
        """Return the actions that are legal in a state."""
        return self.actions

    def states(self) -> list[State]:
        """Return any states to solve for in addition to those reachable from the start."""
        return []

    def _get_start_distribution(self) -> _Categorical:
        return _Categorical("start", self.start)

    @cached_property
    def state(self) -> State:
        """The agent's current state: an assignable attribute, initially the first start state."""
        return _get_first_start(self)

    @cached_property
    def _random(self) -> Random:
        return Random()

    def seed(self, seed: int | None) -> None:
        """Seed reset and step. A copy of a seeded world samples the same sequence."""
        self._random = Random(_validate_seed(seed))
        self._seeded = seed is not None

    def reset(self) -> State:
        """Begin an episode and return its start state."""
        self.state = self._get_start_distribution().sample_value(self._random)
        return self.state

    def step(self, action: Action) -> Step:
        """Sample one of the action's outcomes, and return next_state, reward, done."""
        # Run.env samples the same way from a cache, unless a subclass overrides reset or step.
        if self._ended:
            raise ValueError(_EPISODE_ENDED_MESSAGE)
        outcomes = _get_step_outcomes(self, self.state, action)
        # Inverse transform sampling: each outcome covers an interval as long as its probability.
        remaining_probability = self._random.random() if len(outcomes) > 1 else 0.0
        for probability, next_state, reward, done in outcomes:  # noqa: B007
            remaining_probability -= probability
            if remaining_probability < 0:
                break
        object.__setattr__(self, "state", next_state)  # Bypass __setattr__ below, which is slow.
        if done:
            self._ended = True
        return next_state, reward, done

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "state":  # Assigning a state allows further steps, even after termination.
            self._ended = False

    def __getstate__(self) -> dict[str, Any]:
        return _get_pickle_state(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def render(self) -> None:
        """Print the world. On a grid or in rooms, A marks the agent."""
        print(self)


class GridWorld(World):
    """A grid to cross from the start to a goal. An edge or a wall blocks a move.

    size           the side length, or (rows, columns)
    start          a cell, or {cell: probability}; paths and cliffs then use the first cell
    goal           a cell, several, {cell: reward}, or () for none; by default the bottom right
    walls          cells that cannot be entered
    holes          cells that give hazard_reward and terminate the episode
    cliffs         cells that give hazard_reward and return the agent to the start
    slip           the probability of moving sideways instead, half to each side; 0 is deterministic
    wind           for each column, how many cells it pushes upward an agent that moves from it
    step_reward    the reward for a move that enters floor or is blocked
    goal_reward    the reward for entering a goal
    hazard_reward  by default -1 / (1 - gamma), the value of -1 at every step; at gamma 1, -100
    rewards        {cell: reward for entering it}, which overrides the reward for its kind
    mask           if true, moves into an edge or a wall are illegal
    terminal       if false, entering a goal does not terminate the episode
    random_start   if true, episodes start uniformly on the free cells that can reach a goal
    gamma          by default 0.99, or 1 - 5 / steps if the shortest path is over 500 steps

    The settings are read-only after construction. To add actions, a subclass extends `moves`,
    which is {action: (row_offset, column_offset)}.

    >>> world = GridWorld((2, 3), walls=[(1, 1)])
    >>> world.step("right")
    ((0, 1), -1.0, False)
    >>> world.render()
    S A .
    . # G
    """

    moves: dict[Action, Cell] = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
    actions: tuple[Action, ...] = tuple(moves)
    terrain: Mapping[Cell, str]  # "wall", "hole", "cliff" or "goal"; floor cells are omitted
    _read_only_attributes: Collection[str] = ()

    def __init__(
        self,
        size: int | tuple[int, int] = 4,
        *,
        start: Cell | Mapping[Cell, float] = (0, 0),
        goal: Cell | Iterable[Cell] | None = None,
        walls: Iterable[Cell] = (),
        holes: Iterable[Cell] = (),
        cliffs: Iterable[Cell] = (),
        slip: float = 0.0,
        wind: Iterable[int] = (),
        step_reward: float = -1,
        goal_reward: float = 10,
        hazard_reward: float | None = None,
        rewards: Mapping[Cell, float] | None = None,
        mask: bool = False,
        terminal: bool = True,
        random_start: bool = False,
        gamma: float | None = None,
    ) -> None:
        shape = _validate_grid_shape(size)
        rows, columns = shape
        goals = _validate_goal_cells((rows - 1, columns - 1) if goal is None else goal)
        _check_attribute_conflicts(
            self, size=size, rows=rows, columns=columns, start=start, goal=goal, goals=goals,
            walls=walls, holes=holes, cliffs=cliffs, slip=slip, wind=wind,
            step_reward=step_reward, goal_reward=goal_reward, rewards=rewards,
            mask=mask, terminal=terminal, random_start=random_start,
        )  # fmt: skip
        self.size = rows if rows == columns else shape
        self.rows, self.columns = shape
        self.goals = goals
        self.terrain = _build_terrain(shape, wall=walls, hole=holes, cliff=cliffs, goal=goals)
        self.rewards = _build_cell_rewards(shape, self.terrain, goal, rewards)
        self._explicit_start_distribution = _build_start_distribution(shape, self.terrain, start)
        self.start = next(iter(self._explicit_start_distribution))
        self.slip = _validate_float("slip", slip, 0, 1)
        self.wind = _validate_wind(wind, columns)
        self.step_reward = _validate_float("step_reward", step_reward)
        self.goal_reward = _validate_float("goal_reward", goal_reward)
        if hazard_reward is not None:
            self.hazard_reward = _validate_float("hazard_reward", hazard_reward)
        if gamma is not None:
            self.gamma = _validate_float("gamma", gamma, 0, 1)
        self.mask = _validate_bool("mask", mask)
        self.terminal = _validate_bool("terminal", terminal)
        self.random_start = _validate_bool("random_start", random_start)
        if self.actions is GridWorld.actions:  # A subclass may have extended moves.
            self.actions = tuple(self.moves)
        self._read_only_attributes = _get_read_only_attributes(self)

    def outcomes(self, state: Cell, action: Action) -> list[Outcome]:
        """Return the intended move's outcome and, if slip makes it stochastic, the two sideways."""
        row_offset, column_offset = self.moves[action]
        if not self.slip:  # deterministic
            return [self._compute_outcome(1.0, state, row_offset, column_offset)]
        return [
            self._compute_outcome(1 - self.slip, state, row_offset, column_offset),
            # the offset rotated by 90 degrees in each direction
            self._compute_outcome(self.slip / 2, state, -column_offset, row_offset),
            self._compute_outcome(self.slip / 2, state, column_offset, -row_offset),
        ]

    def _compute_outcome(
        self, probability: float, state: Cell, row_offset: int, column_offset: int
    ) -> Outcome:
        """Return the transition for a move, which depends on the kind of cell that it enters."""
        cell = self._compute_next_cell(state, row_offset, column_offset)
        if cell == state:  # A self-transition enters no cell.
            return probability, state, self.step_reward, False
        kind = self.terrain.get(cell)
        if kind is None:  # floor
            return probability, cell, self.rewards.get(cell, self.step_reward), False
        if kind == "goal":
            return probability, cell, self.rewards.get(cell, self.goal_reward), self.terminal
        if kind == "hole":
            return probability, cell, self.rewards.get(cell, self.hazard_reward), True
        return probability, self.start, self.rewards.get(cell, self.hazard_reward), False  # cliff

    def _compute_next_cell(self, cell: Cell, row_offset: int, column_offset: int) -> Cell:
        """Return the cell that a move ends in, after any wind."""
        if not self.wind:
            return self._shift_cell(cell, row_offset, column_offset)
        _, column = cell
        row_offset -= self.wind[column]
        cell = self._shift_cell(cell, 0, column_offset)
        for _ in range(min(abs(row_offset), self.rows)):  # one row at a time, so a wall stops it
            cell = self._shift_cell(cell, 1 if row_offset > 0 else -1, 0)
        return cell

    def _shift_cell(self, cell: Cell, row_offset: int, column_offset: int) -> Cell:
        """Return the cell at an offset, or the same cell if that is off the grid or a wall."""
        row, column = cell
        row += row_offset
        column += column_offset
        target_cell = row, column
        is_on_grid = 0 <= row < self.rows and 0 <= column < self.columns
        return target_cell if is_on_grid and self.terrain.get(target_cell) != "wall" else cell

    def legal_actions(self, state: Cell) -> Sequence[Action]:
        """Return every action or, with mask, those that are not blocked."""
        if not self.mask:
            return self.actions
        blocked_actions = [
            action
            for action, offset in self.moves.items()
            if any(offset) and self._shift_cell(state, *offset) == state
        ]
        return [action for action in self.actions if action not in blocked_actions]

    def states(self) -> list[Cell]:
        """Return every cell where the agent can act."""
        cells = product(range(self.rows), range(self.columns))
        return [cell for cell in cells if self._is_free_cell(cell) and [*self.legal_actions(cell)]]

    def _is_free_cell(self, cell: Cell) -> bool:
        """Return True if the cell is floor, or a goal that does not terminate the episode."""
        kind = self.terrain.get(cell)
        return kind is None or (kind == "goal" and not self.terminal)

    @cached_property
    def gamma(self) -> float:  # type: ignore[override]
        """The discount factor."""
        # Keep gamma ** distance near e ** -5 or above, so the goal's reward still guides the agent.
        return 1 - 5 / max(_compute_max_start_distance(self), 500)

    @cached_property
    def hazard_reward(self) -> float:
        """The reward for entering a hole or a cliff."""
        # Rounding turns -99.99999999999991 into -100.
        return round(-1 / (1 - self.gamma), 9) if self.gamma < 1 else -100.0

    def _get_start_distribution(self) -> _Categorical:
        if self.random_start:
            return self._uniform_start_distribution
        return self._explicit_start_distribution

    @cached_property
    def _uniform_start_distribution(self) -> _Categorical:
        cells = _find_random_start_cells(self) or [self.start]
        return _Categorical("start", dict.fromkeys(cells, 1 / len(cells)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._read_only_attributes:
            raise AttributeError(f"{name} is read-only after construction; create a new GridWorld")
        super().__setattr__(name, value)

    def __str__(self) -> str:
        markers = {self.start: "S", self.state: "A"}
        return textwrap.dedent(_render_grid(self, markers, width=2 * self.columns))

    @classmethod
    def from_text(
        cls, text: str, *, legend: Mapping[str, str] | None = None, **options: Any
    ) -> Self:
        """Parse a map: S start, G goal, # wall, H hole, C cliff, and ".", F or a space for floor.

        Cells are adjacent, or delimited by spaces, tabs, commas or semicolons. A Moving AI map is
        recognized by its header. Other symbols need a legend, in which a kind may have a reward:
        {"1": "wall", "~": "floor:-5"}. A CSV row with only empty cells is skipped, but is an error
        in a map with no floor symbol. The options are GridWorld's; start= and goal= override
        the map's symbols.
        """
        parsed_map = _parse_map(text, {} if legend is None else legend)
        return cls(parsed_map.shape, **_merge_map_options(parsed_map, options))

    @classmethod
    def from_image(cls, image: Any, size: int | tuple[int, int], **options: Any) -> Self:
        """Parse a Pillow image by the center pixel of each cell: dark is wall, and red is goal.

        The image must be cropped to the map, and size is its side length or (rows, columns). A wall
        must be at least one cell thick; a thinner line across the whole image is ignored. The
        options are GridWorld's: start defaults to the top left, and goal= overrides the red cells.
        """
        return cls(size, **_merge_map_options(_parse_image(image, size), options))


# ==== Greedy policies and paths ===================================================================


def greedy_policy(Q: TableLike) -> Policy:
    """Return the highest-valued action in each state. The first action wins a tie."""
    _check_table_not_flat(Q)
    Q = _coerce_q_or_policy(None, Q)
    return {state: _get_argmax_action(row) for state in Q if (row := _get_action_values(Q, state))}


def _get_argmax_action(row: Row) -> Action:
    return max(row, key=row.__getitem__)


def _select_greedy_action(env: Any, Q: Table, state: State, legal_actions: list[Action]) -> Action:
    """Return the highest-valued legal action or, in an unvisited state, the first legal action."""
    row = _get_action_values(Q, state)
    if not row:
        return legal_actions[0]
    if row.keys() - legal_actions:
        row = _drop_illegal_actions(env, Q, state, legal_actions)
    # Return the env's own object, since a policy array may hold 1.0 for the action 1.
    return legal_actions[legal_actions.index(_get_argmax_action(row))]


class NoRouteError(ValueError):
    """No path reaches a goal.

    A path enters no hole or cliff and, if the world has goals, terminates nowhere else. On a grid
    it takes the intended moves, as if slip were 0.
    """


def shortest_path(env: World, start: State = None) -> list[State]:
    """Return the states of a shortest path to a goal, by breadth-first search.

    In a world with no goals, the path ends at a terminal transition with the highest reward. In a
    world that is not a grid, it may take any outcome with a nonzero probability.
    """
    world = _disable_slip(env)
    start = _resolve_path_start(env, start)
    if start in world.goals:
        return [start]
    parents = {start: start}
    queue = deque([start])
    terminal_transitions = []
    while queue:
        state = queue.popleft()
        for _, next_state, reward, done in _iter_path_transitions(world, state):  # no hazards
            if next_state in world.goals:
                return [*_reconstruct_path(state, parents), next_state]
            if done:
                terminal_transitions.append((reward, state, next_state))
            elif next_state not in parents:
                parents[next_state] = state
                queue.append(next_state)
        _check_state_count(len(parents), MAX_CELLS, state)
    if not terminal_transitions:
        raise NoRouteError(f"the goal is unreachable from {start!r}")
    _, state, final_state = max(terminal_transitions, key=itemgetter(0))  # the highest reward
    return [*_reconstruct_path(state, parents), final_state]


def greedy_path(env: World, Q: TableLike, start: State = None) -> list[State]:
    """Return the states on the greedy policy's path. Raise NoRouteError if it reaches no goal.

    In a world that is not a grid, it takes the likeliest outcome that is not a self-transition.
    Of equally likely ones, it prefers a state that is not yet on the path.
    """
    world = _disable_slip(env)
    state = _resolve_path_start(env, start)
    Q = _coerce_q_or_policy(env, Q)
    path = [state]
    visited = set()
    done = False
    while not (done or state in world.goals):
        if state in visited:
            raise NoRouteError(f"the path loops at {state!r}")
        if not _get_action_values(Q, state):
            raise NoRouteError(f"the path reaches {state!r}, which is unvisited")
        visited.add(state)
        action = _select_greedy_action(world, Q, state, _require_legal_actions(world, state))
        _, next_state, _, done = _select_nominal_outcome(world, state, action, visited)
        if _is_failure_transition(world, state, action, next_state, done):
            raise NoRouteError(
                f"the path enters a hole, a cliff or a non-goal terminal state after {state!r}"
            )
        state = next_state
        path.append(state)
    return path


# ==== Dynamic programming =========================================================================


def value_iteration(env: World, gamma: float | None = None, epsilon: float = 0.0) -> Table:
    """Return the optimal action values Q*, to a relative error of 1e-6 (Sutton & Barto, 4.4).

    It sweeps the Bellman optimality equation in place (Gauss-Seidel) until V converges:

        Q(s, a) = the sum over outcomes of probability * (reward + gamma * V(s'))
        V(s) = max Q(s, a)

    Here and below, gamma defaults to world.gamma. With epsilon, return the values of the best
    epsilon-greedy policy, which is what SARSA learns if its epsilon is constant. A value near 0,
    where rewards cancel, is accurate only to 1e-6 of its successors' values.

    The code below accelerates the sweeps. The textbook's plain loop gives the same values:

    >>> world = GridWorld(slip=0.2)
    >>> V, delta = dict.fromkeys(world.states(), 0.0), 1.0
    >>> def compute_q_value(state, action):
    ...     outcomes = world.outcomes(state, action)
    ...     return sum(p * (r if done else r + world.gamma * V[s]) for p, s, r, done in outcomes)
    >>> while delta > 1e-9:
    ...     delta = 0.0
    ...     for state, old_value in V.items():
    ...         V[state] = max(compute_q_value(state, action) for action in world.actions)
    ...         delta = max(delta, abs(V[state] - old_value))
    >>> Q = value_iteration(world)
    >>> all(abs(max(Q[state].values()) - V[state]) < 1e-5 for state in V)
    True
    """
    world = _tabulate_world(env)
    model = world.model  # {state: {action: outcomes}}
    gamma = _resolve_gamma(env, gamma)
    epsilon = _validate_float("epsilon", epsilon, 0, 1)
    if gamma == 1 and not _is_terminating_reward_process(world):
        # If a policy can loop, undiscounted sweeps may not converge. Solve just below 1 first.
        return _solve_undiscounted(world, epsilon)
    tolerance = _compute_convergence_tolerance(world, gamma, epsilon)  # theta, relative to V
    accelerator = _SweepAccelerator(world, gamma, epsilon)
    V = dict.fromkeys(model, accelerator.estimate_initial_value())
    Q: Table = {state: {} for state in model}
    for sweep_index in range(_MAX_SWEEPS):
        previous_V = V.copy()
        for state in accelerator.get_sweep_order(sweep_index):  # every state once
            row = Q[state]
            for action, outcomes in model[state].items():
                value = 0.0
                for probability, next_state, reward, done in outcomes:
                    value += probability * (reward if done else reward + gamma * V[next_state])
                row[action] = value
            V[state] = max(row.values())
            if epsilon:
                V[state] = (1 - epsilon) * V[state] + epsilon * sum(row.values()) / len(row)
        has_converged = all(abs(V[s] - previous_V[s]) <= tolerance * abs(V[s]) for s in V)
        if has_converged or accelerator.is_stalled_by_rounding(previous_V):
            # Far from a goal, discounting makes actions tie, and a greedy policy could then loop.
            return _break_ties_toward_goals(world, Q)
        # Modified policy iteration: move V toward the greedy policy's values, which costs less than
        # the sweeps that it saves. At a gamma near 1, sweeps alone would exceed _MAX_SWEEPS.
        accelerator.evaluate_greedy_policy(V, Q, sweep_index)
    raise ValueError(f"the values do not converge at gamma {gamma}; pass a lower gamma")


# ==== Policy rendering ============================================================================


def format_policy(env: Any, Q: TableLike, width: int = 80) -> str:
    """Render the greedy action in each cell. Brackets mark the path, and "." an unvisited cell.

    A grid with slip has no path marked. A grid too wide for brackets shows only the path.

    >>> world = GridWorld.from_text("S..\\n.#G")
    >>> print(format_policy(world, value_iteration(world)))
    S> [>][v]
     ^  #  G
    """
    width = _validate_int("width", width, 1)
    Q = _coerce_q_or_policy(env, Q)
    legal_Q = _filter_legal_actions(env, _filter_free_cells(env, Q), check_declared=True)
    policy = greedy_policy(legal_Q)
    path = []
    if _has_transition_model(env) and not getattr(env, "slip", 0):
        with suppress(NoRouteError):
            path = greedy_path(env, Q)
    if not isinstance(env, GridWorld):
        return _format_policy_listing(policy, path, width)
    symbols, legend_lines = _assign_action_symbols(env, width)  # arrows; digits for other actions
    markers = {cell: symbols.get(action, "?") for cell, action in policy.items()}
    path_markers = {cell: markers[cell] for cell in path[:-1] if cell in markers}
    cell_width = 3 if 3 * env.columns <= width else 1
    if cell_width == 3:
        start_marker = f"S{markers.get(env.start, ' ')} "
        markers |= {cell: f"[{marker}]" for cell, marker in path_markers.items()}
    else:
        start_marker = "S"
        markers = path_markers or markers
    markers |= {env.start: start_marker} | dict.fromkeys(env.goals, "G")
    return "\n".join([_render_grid(env, markers, width, cell_width), *legend_lines])


# ==================================================================================================
# The reference ends here. The rest is the implementation, to be looked up as needed.
# ==================================================================================================


# ==== Policy evaluation ===========================================================================


type PolicyFunction = Callable[[State], Any]  # returns an action, or {action: probability}


def policy_values(
    world: World, Q: TableLike | PolicyFunction, gamma: float | None = None, epsilon: float = 0.0
) -> dict[State, float]:
    """Policy evaluation: return the expected return from each state (Sutton & Barto, 4.1).

    Q is a Q-table, whose greedy policy is evaluated; a policy; or a function from a state to an
    action or to {action: probability}. A state that a table omits, or where a function returns
    None, takes its first legal action. With probability epsilon, the action is uniformly random.

    A table whose rows all sum to 1 could hold probabilities, so it raises ValueError, unless it is
    Q* or both readings give the same policy. Rows of four decimals or fewer may miss 1 by 0.02.
    """
    policy = _resolve_policy(world, Q, gamma)
    tabulated_world = _tabulate_world(world)
    process = _induce_reward_process(tabulated_world, policy, epsilon, roots=tabulated_world.model)
    return _solve_reward_process(process, _resolve_gamma(world, gamma))


def evaluate(
    env: World, Q: TableLike | PolicyFunction, gamma: float | None = None, epsilon: float = 0.0
) -> float:
    """Return the expected return of an episode: policy_values, averaged over the start states."""
    process = _induce_reward_process(env, _resolve_policy(env, Q, gamma), epsilon)
    return _compute_expected_return(process, _resolve_gamma(env, gamma))


def _induce_reward_process(
    world: World, policy: Table | PolicyFunction, epsilon: float = 0.0, roots: Iterable[State] = ()
) -> _RewardProcess:
    """Return the Markov reward process of a policy, as reachable from roots or else the start."""
    epsilon = _validate_float("epsilon", epsilon, 0, 1)

    def expand_state(state: State) -> OutcomesByAction:
        legal_actions = _require_legal_actions(world, state)
        if callable(policy):
            distribution = _query_policy_function(policy, state, legal_actions)
        else:
            distribution = {_select_greedy_action(world, policy, state, legal_actions): 1.0}
        actions = legal_actions if epsilon else distribution
        outcomes_by_action = {a: _get_repeatable_outcomes(world, state, a) for a in actions}
        return {_POLICY_ACTION: _mix_outcomes(outcomes_by_action, distribution, epsilon)}

    model = _build_reachable_model(roots or world._get_start_distribution(), expand_state)
    return _RewardProcess(world, model)


def _mix_outcomes(
    outcomes_by_action: OutcomesByAction, distribution: dict[Action, float], epsilon: float
) -> Sequence[Outcome]:
    """Return the outcomes of sampling an action from distribution or, with epsilon, uniformly."""
    if len(distribution) == 1 and not epsilon:
        [action] = distribution
        return outcomes_by_action[action]
    mixture: dict[Step, float] = {}  # Merging equal steps saves work in each sweep.
    for action, outcomes in outcomes_by_action.items():
        weight = epsilon / len(outcomes_by_action) + (1 - epsilon) * distribution.get(action, 0)
        for probability, next_state, reward, done in outcomes:
            step = next_state, reward, done
            mixture[step] = mixture.get(step, 0.0) + weight * probability
    return [(p, next_state, reward, done) for (next_state, reward, done), p in mixture.items()]


def _solve_reward_process(process: _RewardProcess, gamma: float) -> dict[State, float]:
    """Return the state values. With one action per state, value iteration is policy evaluation."""
    if gamma not in process.value_cache:
        Q = value_iteration(process, gamma)
        process.value_cache[gamma] = {state: row[_POLICY_ACTION] for state, row in Q.items()}
    return process.value_cache[gamma]


def _compute_expected_return(process: _RewardProcess, gamma: float) -> float:
    V = _solve_reward_process(process, gamma)
    starts = process.start_distribution.items()
    return _validate_return(sum(probability * V[state] for state, probability in starts))


# ==== Optimality check ============================================================================


_DEFAULT_TOLERANCE = 0.01  # relative to the optimal return
_CANCELLATION_FACTOR = 0.1  # of the tolerance, where it is relative to the expected absolute return
_MIN_RATIO = 0.9  # of the optimal policy's goal probability, or of its lead over the random policy
_DETERMINISTIC_TOLERANCE = 1e-9  # It allows only for rounding.


def is_optimal(
    env: World, Q: TableLike, gamma: float | None = None, *, tolerance: float | None = None
) -> bool:
    """Return True if Q's greedy policy is optimal. Only the states that it reaches matter.

    In a deterministic world, it needs the optimal return from every start state, and a row for
    each state on its paths. In a stochastic world, its expected return may be lower by 1% of the
    optimal return or, if that is more, by 0.1% of the expected absolute return. That is the optimal
    policy's return with abs(reward) for each reward or, if that diverges, the largest abs(reward).

    A distant goal or a large constant reward makes all returns alike. So with goals, Q also needs
    90% of the optimal policy's discounted probability of reaching one; 100% if the world is
    deterministic. Without goals, it needs 90% of the optimal policy's lead in expected return over
    the uniformly random policy.

    tolerance, from 0 to 1, replaces the 1%, and a tenth of it the 0.1%. Above 0, a deterministic
    world is checked as a stochastic one, by the mean over its start states. Above 0.1, the 90%
    becomes 1 - tolerance. At 0, every criterion allows only the solver's error.
    """
    return _OptimalityCheck(env, gamma, tolerance).accepts_table(_coerce_table_to_score(env, Q))


def check_optimality(
    env: World, Q: TableLike, gamma: float | None = None, *, tolerance: float | None = None
) -> OptimalityReport:
    """Apply the criteria of is_optimal, and report why and where Q is not optimal.

    >>> world = GridWorld.from_text("S.G", gamma=0.5)
    >>> print(check_optimality(world, {(0, 0): "right", (0, 1): "up"}))
    Not optimal: the return from state (0, 0) is -2, which is 6 below the optimal 4;
    the policy does not terminate from state (0, 0);
    the largest regret is in state (0, 1).
    state   action  optimal action  regret
    (0, 1)    'up'         'right'       6
    """
    return _build_report(_OptimalityCheck(env, gamma, tolerance), _coerce_table_to_score(env, Q))


class _OptimalityCheck:
    """The thresholds of is_optimal, computed once for any number of Q-tables.

    Each list has an entry per start state if checks_each_start, or else one entry for their mean.
    """

    def __init__(
        self, env: World, gamma: float | None, tolerance: float | None = None, epsilon: float = 0.0
    ) -> None:
        if tolerance is not None:
            tolerance = _validate_float("tolerance", tolerance, 0, 1)
        self.world = _tabulate_world(env)
        self.gamma = _resolve_gamma(env, gamma)
        self.epsilon = epsilon
        is_deterministic = _is_deterministic(self.world, epsilon)
        if tolerance is None:
            tolerance = 0.0 if is_deterministic else _DEFAULT_TOLERANCE
        self.tolerance = tolerance
        self.solver_error = _DETERMINISTIC_TOLERANCE if is_deterministic else _VALUE_TOLERANCE
        self.checks_each_start = is_deterministic and not tolerance
        self.min_ratio = min(_MIN_RATIO, 1 - tolerance) if tolerance else 1 - self.solver_error
        self.optimal_Q = value_iteration(self.world, self.gamma, epsilon)
        self.optimal_process = _induce_reward_process(self.world, self.optimal_Q, epsilon)
        self.optimal_returns = self._compute_start_values(self.optimal_process)
        # Where an absolute return diverges, the largest abs(reward) keeps the tolerance finite.
        max_reward = max(abs(reward) for _, _, reward, _ in self.optimal_process.list_outcomes())
        returns = self._compute_start_values(self.optimal_process.transform_rewards(abs))
        self.absolute_returns = [value if value < inf else max_reward for value in returns]
        self.optimal_goal_probabilities = self._compute_goal_probabilities(self.optimal_process)

    def accepts_table(self, Q: Table) -> bool:
        process = _induce_reward_process(self.world, Q, self.epsilon)
        return self.describe_failed_criterion(Q, process) is None

    def describe_failed_criterion(self, Q: Table, process: _RewardProcess) -> str | None:
        """Describe the first criterion that Q, which induces process, fails; or return None."""
        if self.checks_each_start:
            # In an unvisited state, the action could be optimal only by accident.
            for state in process.model:
                if not _get_action_values(Q, state):
                    return f"the policy reaches {_describe_state(Q, state)}"
        for i, actual in enumerate(self._compute_start_values(process)):
            if failure := self._describe_failed_return(i, actual):
                return f"the return from {self._describe_start(i)} is {actual:g}, {failure}"
        for i, actual in enumerate(self._compute_goal_probabilities(process)):
            optimal = self.optimal_goal_probabilities[i]
            if actual < self.min_ratio * optimal:
                return (
                    f"the discounted probability of reaching a goal from {self._describe_start(i)} "
                    f"is {actual:g}, which is below {self.min_ratio:.0%} of the optimal {optimal:g}"
                )
        return None

    def _describe_failed_return(self, entry_index: int, actual: float) -> str | None:
        optimal = self.optimal_returns[entry_index]
        absolute_return = self.absolute_returns[entry_index]
        if actual >= optimal - self.solver_error * absolute_return:  # Both may be -inf.
            return None
        gap = optimal - actual
        failure = f"which is {gap:.3g} below the optimal {optimal:g}"
        max_gap = _compute_max_gap(self.tolerance, optimal, absolute_return)
        if gap > max_gap:
            return f"{failure} (tolerance {max_gap:.3g})" if max_gap else failure
        if self.world.goals:
            return None
        lead = optimal - self._random_return  # At gamma 1 it may be inf, which admits any gap.
        if gap > (1 - self.min_ratio) * lead:
            return (
                f"{failure}; its lead over the uniformly random policy is {lead - gap:.3g}, "
                f"which is below {self.min_ratio:.0%} of the optimal {lead:.3g}"
            )
        return None

    @cached_property
    def _random_return(self) -> float:
        return evaluate(self.world, {}, self.gamma, epsilon=1)

    def _describe_start(self, entry_index: int) -> str:
        starts = self.world.start_distribution
        state = starts.support[entry_index]
        if len(starts) == 1:
            return f"state {state!r}"
        if self.checks_each_start:
            return f"state {state!r} (start probability {starts[state]:.3g})"
        return "the start distribution"

    def _compute_start_values(self, process: _RewardProcess) -> list[float]:
        if not self.checks_each_start:
            return [_compute_expected_return(process, self.gamma)]
        V = _solve_reward_process(process, self.gamma)
        return [V[start] for start in self.world.start_distribution]

    def _compute_goal_probabilities(self, process: _RewardProcess) -> list[float]:
        """Return discounted probabilities of reaching a goal, or [] if the world has no goals."""

        def reward_goal_entry(probability: float, state: State, _: float, done: bool) -> Outcome:
            is_goal = state in process.goals
            return probability, state, float(is_goal), done or is_goal

        if not process.goals:
            return []
        return self._compute_start_values(process.transform_outcomes(reward_goal_entry))


def _compute_max_gap(tolerance: float, optimal_return: float, absolute_return: float = 0) -> float:
    """Return the allowed optimality gap. absolute_return keeps it above 0 where rewards cancel."""
    return tolerance * max(abs(optimal_return), _CANCELLATION_FACTOR * absolute_return)


# ==== Optimality report ===========================================================================


_PRINTED_ACTION_COUNT = 5
_PRINTED_VALUE_COUNT = 8
_MAX_OCCUPANCY_GAMMA = 1 - 1e-9  # It keeps the occupancy of a loop finite.
_OCCUPANCY_BATCH_SWEEPS = 20
_OCCUPANCY_BATCH_LIMIT = 150
_OCCUPANCY_ELIMINATION_BATCH = 4  # Densely connected states, which fill in, converge before it.


class SuboptimalAction(NamedTuple):
    """A state that a policy can reach, and the suboptimal action that it takes there.

    The regret is the state's discounted occupancy under the policy, times V*(state) minus
    Q*(state, action). It is the part of the optimality gap that this action accounts for.
    """

    state: State
    action: Action
    optimal_action: Action
    regret: float


@dataclass(frozen=True)
class OptimalityReport:
    """The result of check_optimality. It is true if the policy is optimal.

    optimal                what is_optimal returns
    reason                 the failed criterion, where it fails and Q's row there; or else ""
    expected_return        the policy's, over the start distribution
    optimal_return         the optimal policy's
    suboptimal_actions     the largest regret first; a policy within tolerance may have some
    nonterminating_states  the reachable states from which the policy cannot terminate, unless the
                           optimal policy has such states too; a policy may pass and have some

    The regrets sum to optimal_return - expected_return, by the performance difference lemma. Where
    episodes almost never terminate and gamma is 1 or very near it, a regret is a lower bound. At
    gamma 1, a policy that never terminates can also lose return with no suboptimal action.
    """

    optimal: bool
    reason: str
    expected_return: float
    optimal_return: float
    suboptimal_actions: tuple[SuboptimalAction, ...]
    nonterminating_states: tuple[State, ...] = ()

    def __bool__(self) -> bool:
        return self.optimal

    def __str__(self) -> str:
        summary = f"Not optimal: {self.reason}"
        if self.optimal:
            summary = f"Optimal: the return is {self.expected_return:g} of {self.optimal_return:g}"
            if self.nonterminating_states:
                summary += f"; {_describe_nontermination(self.nonterminating_states)}"
        lines = [_wrap_lines(f"{summary}.".replace("; ", ";\n").splitlines(), width=80)]
        rows = [
            [repr(state), repr(action), repr(optimal_action), f"{regret:.3g}"]
            for state, action, optimal_action, regret in self.suboptimal_actions
        ]
        if rows:
            header = ["state", "action", "optimal action", "regret"]
            lines.append(_format_text_table([header, *rows[:_PRINTED_ACTION_COUNT]]))
        if len(rows) > _PRINTED_ACTION_COUNT:
            lines.append(f"and {len(rows) - _PRINTED_ACTION_COUNT:,} more in suboptimal_actions")
        if rows and self.expected_return == -inf:
            lines.append("The return is unbounded, so these regrets are lower bounds.")
        return "\n".join(lines)


def _build_report(check: _OptimalityCheck, Q: Table) -> OptimalityReport:
    process = _induce_reward_process(check.world, Q)
    suboptimal_actions = _list_suboptimal_actions(check, Q, process)
    expected_return = _compute_expected_return(process, check.gamma)
    optimal_return = _compute_expected_return(check.optimal_process, check.gamma)
    nonterminating_states = _find_nonterminating_states(process)
    if nonterminating_states and _find_nonterminating_states(check.optimal_process):
        nonterminating_states = []
    reasons = []
    if failed_criterion := check.describe_failed_criterion(Q, process):
        reasons.append(failed_criterion)
        if len(check.optimal_returns) > 1:  # The criterion was about one start of several.
            reasons.append(f"the mean return is {expected_return:g} of {optimal_return:g}")
        if nonterminating_states:
            reasons.append(_describe_nontermination(nonterminating_states))
        if suboptimal_actions:
            worst_state = suboptimal_actions[0].state
            reasons.append(f"the largest regret is in {_describe_state(Q, worst_state)}")
            reasons += _describe_row(check, Q, worst_state)
        elif nonterminating_states:
            reasons += _describe_row(check, Q, nonterminating_states[0])
    return OptimalityReport(
        optimal=not reasons,
        reason="; ".join(reasons),
        expected_return=expected_return,
        optimal_return=optimal_return,
        suboptimal_actions=tuple(suboptimal_actions),
        nonterminating_states=tuple(nonterminating_states),
    )


def _describe_nontermination(states: Sequence[State]) -> str:
    return f"the policy does not terminate from state {states[0]!r}"


def _describe_state(Q: Table, state: State) -> str:
    if _get_action_values(Q, state):
        return f"state {state!r}"
    has_entries = _convert_array_to_dict(Q.get(state))
    return f"state {state!r}, " + ("whose row is all NaN" if has_entries else "which is unvisited")


def _describe_row(check: _OptimalityCheck, Q: Table, state: State) -> list[str]:
    """Show a state's row beside Q*'s. A long row is cut, but keeps both greedy actions."""
    row = _convert_array_to_dict(Q.get(state))
    if not (isinstance(row, Mapping) and row):  # A policy has no values.
        return []
    optimal_row = check.optimal_Q[state]
    chosen_action = _select_greedy_action(check.world, Q, state, list(optimal_row))
    actions = dict.fromkeys([chosen_action, _get_argmax_action(optimal_row), *optimal_row, *row])
    shown = list(actions)[:_PRINTED_VALUE_COUNT]
    return [f"there Q is {_format_row(row, shown)}", f"Q* is {_format_row(optimal_row, shown)}"]


def _format_row(row: Mapping[Action, Any], actions: list[Action]) -> str:
    """Show a row's entries for the given actions, with floats rounded to four digits."""
    entries = []
    for action in filter(actions.__contains__, row):
        value = float(f"{float(row[action]):.4g}") if _is_float(row[action]) else row[action]
        entries.append(f"{_convert_to_builtin(action)!r}: {value}")
    if len(entries) < len(row):
        entries.append("...")
    return "{" + ", ".join(entries) + "}"


def _list_suboptimal_actions(
    check: _OptimalityCheck, Q: Table, process: _RewardProcess
) -> list[SuboptimalAction]:
    """Return the actions whose gap or regret exceeds Q*'s error, the largest regret first."""
    entries = []
    for state, occupancy in _compute_occupancy(process, check.gamma).items():
        optimal_row = check.optimal_Q[state]
        action = _select_greedy_action(check.world, Q, state, list(optimal_row))
        optimal_action = _get_argmax_action(optimal_row)
        optimal_value = optimal_row[optimal_action]
        gap = optimal_value - optimal_row[action]
        # The rewards set the scale where they cancel. A tiny gap counts if it recurs often enough.
        rewards = (reward for _, _, reward, _ in process.outcomes(state, _POLICY_ACTION))
        scale = max(map(abs, [optimal_value, *rewards]))
        if gap * max(occupancy, 1) > check.solver_error * scale:
            entries.append(SuboptimalAction(state, action, optimal_action, occupancy * gap))
    return sorted(entries, key=lambda entry: entry.regret, reverse=True)


def _compute_occupancy(process: _RewardProcess, gamma: float) -> dict[State, float]:
    """Return each state's expected discounted visit count, by propagating probability mass."""
    gamma = min(gamma, _MAX_OCCUPANCY_GAMMA)
    equations = _build_occupancy_equations(process, gamma)
    occupancy = [0.0] * (len(equations) + 1)  # The last is at _TERMINAL_INDEX.
    # Elimination's budget follows the sweeps that it would replace, a few per step of the horizon.
    sweep_count = min(2 / (1 - gamma), _OCCUPANCY_BATCH_LIMIT * _OCCUPANCY_BATCH_SWEEPS)
    budget = sweep_count * len(equations)
    min_change = _VALUE_TOLERANCE * (1 - gamma)  # Below it, a rarely visited state has converged.
    is_close = partial(math.isclose, rel_tol=_VALUE_TOLERANCE, abs_tol=min_change)
    for batch_index in range(_OCCUPANCY_BATCH_LIMIT):
        is_elimination_due = batch_index == _OCCUPANCY_ELIMINATION_BATCH
        if is_elimination_due and _solve_by_elimination(equations, occupancy, budget):
            break
        previous_occupancy = occupancy.copy()
        _iterate_with_extrapolation(equations, occupancy, _OCCUPANCY_BATCH_SWEEPS)
        if all(map(is_close, occupancy, previous_occupancy)):
            break
    return dict(zip(process.model, occupancy))


def _build_occupancy_equations(process: _RewardProcess, gamma: float) -> list[_BellmanEquation]:
    """Return the transposed Bellman equations, with the start probabilities as the rewards."""
    inflows: dict[State, list[tuple[float, int]]] = {state: [] for state in process.model}
    for i, state in enumerate(process.model):
        for probability, next_state, _, done in process.outcomes(state, _POLICY_ACTION):
            if not done:
                inflows[next_state].append((gamma * probability, i))
    starts = process.start_distribution
    return [
        (i, starts.get(state, 0.0), terms, 1 - sum(weight for weight, _ in terms))
        for i, (state, terms) in enumerate(inflows.items())
    ]


# ==== Training until optimal ======================================================================


# Nearby values of these constants perform about as well, so they are not worth tuning.
_MAX_SIZING_GAMMA = 0.99  # It keeps the discounted episode length finite.
_MAX_STEPS_MARGIN = 20
_MAX_STEPS_FACTOR = 5  # times the length of the optimal policy's path
_MIN_ATTEMPT_EPISODES = 200
_VISITS_PER_PAIR = 20  # the steps in an attempt for each state-action pair
_PROPAGATION_VISITS = 4  # further visits in the first attempt, per pair and per step of the path
_BUDGET_FACTOR = 2000  # the default episode budget, in base attempts
_MAX_DEFAULT_BUDGET = 10_000_000
_STEPS_PER_CHECKED_OUTCOME = 30  # It keeps the optimality check cheap relative to training.
_CHECK_BACKOFF_DIVISOR = 10  # Checks are at least a tenth of the attempt so far apart.
_DETERMINISTIC_ALPHA = 0.99  # Below 1, the less visited of two equal actions keeps a higher value.
_INITIAL_ALPHA = 0.3  # With a higher one, a single slip into a hazard can lower a whole region.
_ALPHA_DECAY = 0.6  # per round of two attempts
_LOW_EPSILON = 0.03
_HIGH_EPSILON = 0.6
_WORSE_MODE_DIVISOR = 4  # The mode with the lower return gets a quarter of its episodes.
_LAST_ATTEMPT_FACTOR = 1.5  # An attempt takes the remaining budget if that is under this multiple.
_ATTEMPTS_BEFORE_RESTART = 12
_EXTRA_ATTEMPTS_PER_RESTART = 4
_SEED_STRIDE_PER_ATTEMPT = 10**6
_SEED_STRIDE_PER_RESTART = 10**9


class _LearnerSettings(TypedDict, total=False):
    """Keyword arguments for a learner. An absent key leaves the choice to the training plan."""

    episodes: int
    alpha: Rate
    gamma: float
    epsilon: Rate
    seed: int | None
    max_steps: int
    initial: float
    Q: TableLike | None
    on_episode: EpisodeCallback | None


class _Attempt(NamedTuple):
    restart_index: int = 0
    attempt_index: int = 0  # since the last restart
    warm_start_Q: Table | None = None


def train_until_optimal(
    learner: Callable[..., Result], env: World, *, tolerance: float | None = None, **settings: Any
) -> Result:
    """Run any function with q_learning's parameters until is_optimal holds. Return Q, rewards.

    It solves the world first, and derives the initial Q-value, the length of training and the
    stopping criterion from Q*, so its episode counts are not those of model-free learning. No other
    optimal value is written to the learner's table.

    The settings are the learner's, and those omitted are chosen to suit the world. Training is a
    series of attempts: a schedule restarts in each, and `rewards` covers them all. If the budget,
    `episodes`, runs out, it returns the best Q with a RuntimeWarning. If no start state can reach a
    goal, it raises NoRouteError. A table given as Q is checked first, then trained for one attempt,
    and then discarded.

    tolerance is is_optimal's. Sampling may never reach 0 in a stochastic world, and is slow where
    actions differ by a hundredth of the reward noise. There, use value_iteration.

    >>> world = GridWorld(20)
    >>> Q, rewards = train_until_optimal(sarsa, world, seed=0)
    >>> len(greedy_path(world, Q)) - 1
    38
    """
    _check_type("learner", learner, Callable, "a function such as q_learning")
    world = _tabulate_world(env)
    if world.goals and world.goal_distances.keys().isdisjoint(world.start_distribution):
        raise NoRouteError(f"the goal is unreachable from {_get_first_start(env)!r}")
    check = _OptimalityCheck(world, settings.get("gamma"), tolerance)
    settings["gamma"] = check.gamma
    plan = _TrainingPlan(world, check.optimal_Q, cast(_LearnerSettings, settings))
    Q, rewards, stopped = _Trainer(learner, plan, check).run_attempts()
    # A run verifies only the transitions that it took, but the check relies on all of them.
    if settings.get("on_episode") and _build_model(env) != world.model:
        raise ValueError(_WORLD_MODIFIED_MESSAGE)
    if not stopped:
        message = f"not optimal after {len(rewards)} episodes: {_build_report(check, Q).reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Q, rewards


class _TrainingPlan:
    """The lengths and hyperparameters of the attempts on one world.

    The first attempt is long and greedy, to propagate values back along the path. Then two modes
    alternate, each round of two attempts twice as long as the last and with a lower alpha:

    low-epsilon   uses optimistic initialization, so that every action that might be better is
                  tried. It suits SARSA beside a hazard, and includes the first attempt. In a
                  deterministic world it is greedy and never resumes, as multi-step rules need.
    high-epsilon  suits Q-learning. It initializes with 0, since optimistic values never decrease
                  where steps have zero cost.
    """

    def __init__(
        self, world: _TabulatedWorld, optimal_Q: Table, user_settings: _LearnerSettings
    ) -> None:
        self.world = world
        self.user_settings = user_settings
        # With the user's own rates, an attempt may be too slow to finish unless it resumes.
        has_user_rates = user_settings.get("epsilon") or "alpha" in user_settings
        self.uses_deterministic_rates = world.is_deterministic and not has_user_rates
        optimal_values = [*row.values() for row in optimal_Q.values()]
        self.optimistic_q_value = max(value for value in [0.0, *optimal_values] if value < inf)

        # An episode may be one step or a thousand, so sizes scale with the optimal policy's length.
        process = _induce_reward_process(world, optimal_Q)
        capped_gamma = min(user_settings["gamma"], _MAX_SIZING_GAMMA)
        step_counting_process = process.transform_rewards(lambda reward: 1.0)
        discounted_length = _compute_expected_return(step_counting_process, capped_gamma)
        state_count = len(process.model)
        max_goal_distance = max(process.goal_distances.get(s, state_count) for s in process.model)
        path_length = max(discounted_length, max_goal_distance)
        self.max_steps = _MAX_STEPS_MARGIN + round(_MAX_STEPS_FACTOR * path_length)
        outcomes = process.list_outcomes()
        can_terminate = any(done for _, _, _, done in outcomes)
        episode_length = discounted_length if can_terminate else self.max_steps
        self.check_interval = _STEPS_PER_CHECKED_OUTCOME * len(outcomes) / episode_length

        state_action_count = len(optimal_values)
        coverage_episodes = round(_VISITS_PER_PAIR * state_action_count / episode_length)
        self.base_attempt_episodes = _MIN_ATTEMPT_EPISODES + coverage_episodes
        # A visit propagates a value by one step, so each pair needs a few visits per path step.
        # In a deterministic world, even a non-terminating episode may converge just one more pair.
        propagation_episodes = _PROPAGATION_VISITS * state_action_count
        if not world.is_deterministic:
            propagation_episodes = round(propagation_episodes * discounted_length / episode_length)
        self.first_attempt_episodes = self.base_attempt_episodes + propagation_episodes
        default_budget = min(_BUDGET_FACTOR * self.base_attempt_episodes, _MAX_DEFAULT_BUDGET)
        self.episode_budget = user_settings.get("episodes", default_budget)

    def compute_attempt_episodes(self, attempt: _Attempt) -> int:
        if attempt.attempt_index == 0:
            return self.first_attempt_episodes
        return self.base_attempt_episodes << (attempt.attempt_index // 2)  # doubled in each round

    def is_fresh_and_greedy(self, attempt: _Attempt) -> bool:
        is_low_epsilon = attempt.attempt_index % 2 == 0
        return attempt.attempt_index == 0 or (is_low_epsilon and self.uses_deterministic_rates)

    def build_attempt_settings(self, attempt: _Attempt, episodes: int) -> _LearnerSettings:
        """Return the learner's settings for an attempt. The user's override the defaults."""
        is_greedy = self.is_fresh_and_greedy(attempt)
        round_index, is_high_epsilon = divmod(attempt.attempt_index, 2)
        initial_alpha = _INITIAL_ALPHA * _ALPHA_DECAY**round_index
        initial_epsilon = _HIGH_EPSILON if is_high_epsilon else _LOW_EPSILON
        settings: _LearnerSettings = {
            "alpha": _make_inverse_time_schedule(initial_alpha, episodes),
            "epsilon": 0.0 if is_greedy else _make_linear_schedule(initial_epsilon, episodes),
            "initial": 0.0 if is_high_epsilon else self.optimistic_q_value,
            "max_steps": self.max_steps,
        }
        if attempt.attempt_index == 0 and self.uses_deterministic_rates:
            settings["alpha"] = _DETERMINISTIC_ALPHA
        seed = _validate_seed(self.user_settings.get("seed"))
        if seed is not None:
            seed += _SEED_STRIDE_PER_ATTEMPT * attempt.attempt_index
            seed += _SEED_STRIDE_PER_RESTART * attempt.restart_index
        return settings | self.user_settings | {"episodes": episodes, "seed": seed}


class _Trainer:
    """Runs a plan's attempts until the check passes, on_episode stops it, or the budget ends."""

    def __init__(
        self, learner: Callable[..., Result], plan: _TrainingPlan, check: _OptimalityCheck
    ) -> None:
        self.learner = learner
        self.plan = plan
        self.check = check
        self.env = plan.world.source
        self.on_episode = _wrap_callback(plan.user_settings.get("on_episode"))
        self.rewards: list[float] = []  # of all attempts
        self.next_check_episode = plan.check_interval  # within the current attempt
        self.stopped = False

    def run_attempts(self) -> tuple[Table, list[float], bool]:
        """Return Q, rewards, and whether training stopped before the budget ran out."""
        user_Q = _copy_initial_q_table(self.env, self.plan.user_settings.get("Q"))
        if user_Q and self.check.accepts_table(user_Q):
            return user_Q, self.rewards, True
        failed_tables = [user_Q] if user_Q else []
        remaining_episodes = _validate_int("episodes", self.plan.episode_budget, 0)
        for attempt in _iter_attempts(user_Q):
            episodes = self.plan.compute_attempt_episodes(attempt)
            initial_Q = attempt.warm_start_Q
            if attempt.attempt_index >= 2:
                same_mode_Q, other_mode_Q = failed_tables[-2:]
                if not self.plan.is_fresh_and_greedy(attempt):  # Resume the mode's own last table.
                    initial_Q = _fill_rows_with_max(same_mode_Q) or None
                if self._evaluate_table(same_mode_Q) < self._evaluate_table(other_mode_Q):
                    episodes //= _WORSE_MODE_DIVISOR
            if remaining_episodes < _LAST_ATTEMPT_FACTOR * episodes:
                episodes = remaining_episodes
            Q = self._run_learner(self.plan.build_attempt_settings(attempt, episodes), initial_Q)
            if self.stopped or self._is_optimal(Q):
                return Q, self.rewards, True
            failed_tables.append(_filter_legal_actions(self.plan.world, _coerce_q_table(None, Q)))
            remaining_episodes -= episodes
            if not remaining_episodes:
                break
        best_Q = max(reversed(failed_tables), key=self._evaluate_table)  # The latest wins a tie.
        return best_Q, self.rewards, False

    def _run_learner(self, settings: _LearnerSettings, initial_Q: Table | None) -> Table:
        self.next_check_episode = self.plan.check_interval
        earlier_episodes = len(self.rewards)
        on_episode = self._record_episode
        if not self.on_episode:
            on_episode = _TrustedCallback(on_episode)
        settings = settings | {"Q": initial_Q, "on_episode": on_episode}
        Q, attempt_returns = self.learner(self.env, **settings)
        self.rewards[earlier_episodes:] = attempt_returns  # A learner may not call on_episode.
        return Q

    def _record_episode(self, Q: Table, attempt_returns: list[float]) -> bool:
        """Record the episode's return, and return True if training should stop."""
        self.rewards.append(attempt_returns[-1])
        self.stopped = bool(self.on_episode and self.on_episode(Q, self.rewards))
        episode_count = len(attempt_returns)
        if episode_count >= self.next_check_episode:
            interval = max(episode_count // _CHECK_BACKOFF_DIVISOR, self.plan.check_interval)
            self.next_check_episode = episode_count + interval
            self.stopped = self.stopped or self._is_optimal(Q)
        return self.stopped

    def _is_optimal(self, Q: TableLike) -> bool:
        return self.check.accepts_table(_coerce_q_or_policy(self.plan.world, Q))

    def _evaluate_table(self, Q: Table) -> float:
        process = _induce_reward_process(self.plan.world, Q)
        return _compute_expected_return(process, self.check.gamma)


def _iter_attempts(user_Q: Table) -> Iterator[_Attempt]:
    """Yield attempts indefinitely. Restarts escape a second-best path caused by sampling noise."""
    if user_Q:  # It may come from another world and hide what is new, so it gets only one attempt.
        yield _Attempt(warm_start_Q=user_Q)
    for restart_index in count():
        attempt_count = _ATTEMPTS_BEFORE_RESTART + _EXTRA_ATTEMPTS_PER_RESTART * restart_index
        for attempt_index in range(attempt_count):
            yield _Attempt(restart_index, attempt_index)


def _fill_rows_with_max(Q: Table) -> Table:
    """Raise each action to its row's maximum, so that one lowered by sampling noise is retried."""
    return {state: dict.fromkeys(row, max(row.values())) for state, row in Q.items() if row}


def _make_inverse_time_schedule(initial_value: float, episodes: int) -> Callable[[int], float]:
    """Return an inverse-time decay to a fifth of initial_value, to average out sampling noise."""
    return lambda episode: initial_value / (1 + 4 * episode / max(episodes, 1))


def _make_linear_schedule(initial_value: float, episodes: int) -> Callable[[int], float]:
    """Return a linear decay to 0, since SARSA converges to Q* only as exploration ends."""
    return lambda episode: initial_value * max(1 - episode / max(episodes, 1), 0)


# ==== Built-in worlds =============================================================================


class Rooms(World):
    """An undirected graph of rooms joined by doors. A room is any hashable, and also an action.

    >>> shortest_path(Rooms([("hall", "den"), ("den", "yard")], start="hall", goal="yard"))
    ['hall', 'den', 'yard']
    """

    def __init__(
        self, doors: Iterable[tuple[State, State]], *, start: State, goal: State,
        step_reward: float = 0, goal_reward: float = 100, terminal: bool = True,
        gamma: float | None = None,
    ) -> None:  # fmt: skip
        neighbors: dict[State, dict[State, None]] = defaultdict(dict)  # Sets would lose the order.
        for room, other_room in _collect_items("doors", doors, _convert_to_door, "pairs of rooms"):
            neighbors[room][other_room] = None
            neighbors[other_room][room] = None
        self._exits = {room: tuple(rooms) for room, rooms in neighbors.items()}
        self.start = start
        self.goal = _convert_argument("goal", goal, _require_hashable, "one room")
        self.actions = tuple(neighbors)
        self.terminal = _validate_bool("terminal", terminal)
        self.step_reward = _validate_float("step_reward", step_reward)
        self.goal_reward = _validate_float("goal_reward", goal_reward)
        self.gamma = _resolve_gamma(self, gamma)
        starts = self._get_start_distribution()
        for name, rooms in ("start", starts), ("goal", [goal]):
            for room in rooms:
                if room not in neighbors:
                    raise ValueError(f"{name} must be a room that appears in doors, got {room!r}")
        if goal in starts:
            raise ValueError(f"start must differ from goal, got {goal!r} for both")

    def outcomes(self, state: State, action: Action) -> list[Outcome]:
        if action == self.goal:
            return [(1.0, action, self.goal_reward, self.terminal)]
        return [(1.0, action, self.step_reward, False)]

    def legal_actions(self, state: State) -> Sequence[Action]:
        return self._exits.get(state, ())

    def states(self) -> list[State]:
        """Return every room where the agent can act."""
        return [room for room in self._exits if room != self.goal or not self.terminal]

    @property
    def goals(self) -> Collection[State]:  # type: ignore[override]
        """The goal room, as a set."""
        return {self.goal}

    def __str__(self) -> str:
        markers = {self.goal: "G", _get_first_start(self): "S", self.state: "A"}
        return "\n".join(
            f"{markers.get(room, ' ')} {room!r} opens to {', '.join(map(repr, neighbors))}"
            for room, neighbors in self._exits.items()
        )


def _convert_to_door(value: Any) -> tuple[State, State]:
    room, other_room = map(_require_hashable, value)
    return room, other_room


class MDP(World):
    """A world given as table[state][action] = [outcome, ...], like Gymnasium's env.unwrapped.P.

    Give a world with a long path its goals: by return alone, the optimality check may accept a
    policy that never arrives. copy.copy shares the table, so modify only a copy.deepcopy.

    >>> value_iteration(MDP({"s0": {"go": [(1, "s1", 5, True)]}}, start="s0"))
    {'s0': {'go': 5.0}}
    """

    def __init__(
        self, table: Any, start: State, *, gamma: float | None = None, goals: Iterable[State] = ()
    ) -> None:
        def copy_entries(entries: Any) -> dict[Any, Any]:
            return dict(_convert_array_to_dict(entries, Iterable))

        self.start = start
        self.gamma = _resolve_gamma(self, gamma)
        goals = _collect_items("goals", goals, _require_hashable, "a collection of states")
        self.goals = frozenset(goals)
        rows = _convert_argument("table", table, copy_entries, "{state: {action: outcomes}}")
        self.table = {
            state: _convert_argument("a row of table", row, copy_entries, "{action: outcomes}")
            for state, row in rows.items()
        }
        self.actions = tuple(dict.fromkeys(chain.from_iterable(self.table.values())))
        for state in self._get_start_distribution():
            _require_legal_actions(self, state)
        for state, row in self.table.items():
            for action in row:
                row[action] = _get_validated_outcomes(self, state, action)
                for _, next_state, _, done in row[action]:
                    if not done:
                        _require_legal_actions(self, next_state)

    def outcomes(self, state: State, action: Action) -> list[Outcome]:
        return self.table[state][action]  # type: ignore[no-any-return]

    def legal_actions(self, state: State) -> Sequence[Action]:
        return tuple(self.table.get(state, ()))

    def states(self) -> list[State]:
        return list(self.table)


WORLDS: dict[str, Callable[..., GridWorld | Rooms]] = {
    "tutorial": GridWorld,
    # Jinyu Guan's path-finding example
    "obstacles": partial(
        GridWorld, 20, start=(15, 12), goal=(9, 9), step_reward=0, goal_reward=100,
        walls=[(row, column) for row in (3, 4, 5, 6, 10, 11, 12, 13, 14) for column in (9, 10)]
        + [(row, column) for row in (13, 14) for column in (11, 12, 13)],
        mask=True, terminal=False, random_start=True, gamma=0.8,
    ),
    # The six-room Q-learning tutorial
    "rooms": partial(
        Rooms, [(0, 4), (1, 3), (1, 5), (2, 3), (3, 4), (4, 5), (5, 5)],
        start=2, goal=5, terminal=False, gamma=0.8,
    ),
    # Cliff walking (Sutton & Barto, Example 6.6)
    "cliff": partial(
        GridWorld, (4, 12), start=(3, 0), goal=(3, 11), goal_reward=-1, gamma=1,
        cliffs=[(3, column) for column in range(1, 11)],
    ),
    # The windy gridworld (Sutton & Barto, Example 6.5)
    "windy": partial(
        GridWorld, (7, 10), start=(3, 0), goal=(3, 7), goal_reward=-1, gamma=1,
        wind=(0, 0, 0, 1, 1, 1, 2, 2, 1, 0),
    ),
    # Gymnasium's FrozenLake
    "lake": partial(
        GridWorld.from_text, "SFFF\nFHFH\nFFFH\nHFFG", slip=2 / 3,
        step_reward=0, goal_reward=1, hazard_reward=0,
    ),
}  # fmt: skip


# ==== Environment adapters and rollouts ===========================================================


type _WrappedEnv = _CachingSimulator | _EnvAdapter
_EPISODE_ENDED_MESSAGE = "the episode has ended: call reset() before the next step()"
_WORLD_MODIFIED_MESSAGE = (
    "the world changed during the run: train in stages, passing each stage's table to the next as "
    "Q=; or, if outcomes samples, list the distribution instead or write an env with reset and step"
)


def rollout(
    env: Any, Q: TableLike, *, seed: int | None = None, max_steps: int = 10_000
) -> list[tuple[State, Action, float]]:
    """Run Q's greedy policy for one episode of any env. Return [(state, action, reward), ...]."""
    max_steps = _validate_int("max_steps", max_steps, 1)
    wrapped_env = _wrap_env(env)
    if seed is not None:
        wrapped_env.seed(_validate_seed(seed))
    Q = _coerce_q_or_policy(wrapped_env.source, Q)
    trajectory, _, _ = _follow_greedy_policy(wrapped_env, Q, wrapped_env.reset(), max_steps)
    return trajectory


def _follow_greedy_policy(
    env: _WrappedEnv, Q: Table, state: State, max_steps: int, goals: Collection[State] = ()
) -> tuple[list[tuple[State, Action, float]], State, bool]:
    """Step env from its current state. Return the trajectory, the final state, and done."""
    trajectory: list[tuple[State, Action, float]] = []
    done = False
    while not (done or state in goals) and len(trajectory) < max_steps:
        action = _select_greedy_action(env.source, Q, state, _require_legal_actions(env, state))
        next_state, reward, done = env.step(action)
        trajectory.append((state, action, reward))
        state = next_state
    env.check_world_unchanged()
    return trajectory, state, done


def _wrap_env(env: Any) -> _WrappedEnv:
    """Return the object to step in place of env. Threads may share a simulated world."""
    return _CachingSimulator(env) if _has_transition_model(env) else _EnvAdapter(env)


class _TrustedCallback(partial[bool]):
    """An on_episode that runs none of the user's code, so it needs no checks."""


def _wrap_callback(on_episode: Any, env: _WrappedEnv | None = None) -> EpisodeCallback | None:
    """Return on_episode with checks that its result is a bool, and that it leaves env unchanged."""
    if on_episode is None or isinstance(on_episode, _TrustedCallback):
        return on_episode
    _check_type("on_episode", on_episode, Callable, "a function of Q and rewards, or None")

    def call_with_checks(Q: Table, rewards: list[float]) -> bool:
        name = "on_episode's result (True to stop training, or None to continue)"
        should_stop = _validate_bool(name, on_episode(Q, rewards))
        if env and len(rewards).bit_count() == 1:  # The check is slow, so do it at powers of 2.
            env.check_world_unchanged()
        return should_stop

    return call_with_checks


class _ObservedEnv:
    """An env whose states cannot be listed, so a table's keys are compared with an observation."""

    _example_observation: State
    _observation_range = range(0)  # of a Discrete space

    def _is_possible_observation(self, state: State) -> bool:
        """Return True if a state is in the Discrete space, or has an observation's structure."""
        if self._observation_range and _is_index(state):
            return int(state) in self._observation_range
        return bool(_get_structure(state) == _get_structure(self._example_observation))


def _get_structure(state: State) -> Any:
    """Return what an env's observations have in common: tuple nesting, and where strings are."""
    return [*map(_get_structure, state)] if isinstance(state, tuple) else isinstance(state, str)


class _EnvAdapter(_ObservedEnv):
    """A user's env, with defaults for its optional members and its steps validated."""

    def __init__(self, env: Any) -> None:
        _check_env_interface(env)
        self.env = env
        self.truncated = False
        self.actions = getattr(env, "actions", ())
        self.legal_actions = getattr(env, "legal_actions", lambda state: env.actions)
        self.seed = env.seed if callable(getattr(env, "seed", None)) else lambda seed: None
        self._observation_range = getattr(env, "_observation_range", range(0))
        self.pending_starts: list[State] = []

    @property
    def source(self) -> Self:
        """What a Q-table is validated against."""
        return self

    @cached_property
    def _example_observation(self) -> State:
        """The first start state. reset returns it next, so the env is not reset an extra time."""
        self.pending_starts.append(self.reset())
        return _convert_to_builtin(*self.pending_starts)

    def reset(self) -> State:
        state = self.pending_starts.pop() if self.pending_starts else self.env.reset()
        if not _is_hashable(state):
            raise TypeError(
                "the states from reset and step must be hashable, such as tuples, got "
                f"{reprlib.repr(state)}; a Gymnasium env needs from_gymnasium(env)"
            )
        return state

    def step(self, action: Action) -> Step:
        try:
            result = self.env.step(action)
        except Exception as error:
            error.add_note(f"in env.step for action {action!r}")
            raise
        try:
            next_state, reward, done = result
            if not -_MAX_MAGNITUDE <= reward <= _MAX_MAGNITUDE or (done and done != 1):
                _validate_float("reward", reward)  # One of these raises. Always calling is slow.
                _validate_bool("done", done)
        except (TypeError, ValueError) as error:
            expected = "env.step must return (next_state, reward, done)"
            raise type(error)(f"{error}; {expected}, got {reprlib.repr(result)}") from None
        self.truncated = done and getattr(self.env, "truncated", False)
        return next_state, float(reward), done

    def check_world_unchanged(self) -> None:
        """Do nothing: no transition is cached, so a change to the env takes effect."""


def _check_env_interface(env: Any) -> None:
    if isinstance(env, type) or not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"env must be an object with reset() and step(action), got {env!r:.80}")
    if hasattr(env, "actions"):
        return
    action_space = getattr(env, "action_space", None)
    if hasattr(action_space, "sample") or hasattr(action_space, "n"):
        raise TypeError("env is a Gymnasium environment: pass from_gymnasium(env) instead")
    if not hasattr(env, "legal_actions"):
        found = "neither" if action_space is None else f"action_space={reprlib.repr(action_space)}"
        raise TypeError(f"env must have `actions`, a collection, or legal_actions, got {found}")


_OLD_GYM_MESSAGE = (
    "env must have Gymnasium's API, not the old Gym's: reset(seed=) returns (observation, info), "
    "and step returns (observation, reward, terminated, truncated, info)"
)


class from_gymnasium(_ObservedEnv):
    """A Gymnasium environment with discrete actions and observations, wrapped as an env.

    An integer array becomes a tuple, and a dict becomes a sorted tuple of (key, value) pairs.
    """

    def __init__(self, env: Any) -> None:
        action_space = getattr(env, "action_space", env)
        self.env = env
        self.actions = _get_discrete_range(action_space)
        self.truncated = False
        if not self.actions:
            raise TypeError(
                f"env must be a Gymnasium env with Discrete actions, got {action_space}"
            )
        self._observation_space = getattr(env, "observation_space", None)
        self._observation_range = _get_discrete_range(self._observation_space)
        self._pending_seed: int | None = None
        if getattr(self._observation_space, "shape", None):
            self.reset()  # Reject continuous observations now, rather than during training.

    def seed(self, seed: int | None) -> None:
        self._pending_seed = _validate_seed(seed)

    def reset(self) -> State:
        try:
            result = self.env.reset(seed=self._pending_seed)
        except TypeError as error:
            if "keyword argument 'seed'" in str(error):
                raise TypeError(f"{_OLD_GYM_MESSAGE}; got {error}") from None
            raise
        self._pending_seed = None  # Seeding every reset would repeat the same episode.
        match result:
            case (observation, dict() | None):
                _check_discrete_scalars(self._observation_space, observation)
                self._example_observation = _convert_to_builtin(observation)
                return self._example_observation
        raise TypeError(f"{_OLD_GYM_MESSAGE}; got {reprlib.repr(result)} from reset")

    def step(self, action: Action) -> Step:
        result = self.env.step(action)
        if len(result) != 5:
            raise TypeError(f"{_OLD_GYM_MESSAGE}; got {reprlib.repr(result)} from step")
        observation, reward, terminated, truncated, _ = result
        self.truncated = truncated and not terminated
        return _convert_to_builtin(observation), float(reward), bool(terminated or truncated)

    @cached_property
    def _example_observation(self) -> State:
        """The observation from the last reset or, if there was none, from an extra reset."""
        observation, _ = self.env.reset()
        return _convert_to_builtin(observation)


def _get_discrete_range(space: Any) -> range:
    """Return the integers of a Discrete space, or an empty range for any other space."""
    if not hasattr(space, "n") or getattr(space, "shape", None):  # MultiBinary has n and a shape.
        return range(0)
    start = int(getattr(space, "start", 0))
    return range(start, start + int(space.n))


def _check_discrete_scalars(space: Any, observation: Any) -> None:
    """Reject a float from a scalar Box. Unlike an array of floats, it would pass as a state."""
    subspaces = getattr(space, "spaces", None)
    if subspaces and isinstance(observation, (dict, tuple)):  # a Dict or a Tuple space
        subspaces = _convert_array_to_dict(subspaces, Sequence)
        for key, item in _convert_array_to_dict(observation, tuple).items():
            _check_discrete_scalars(subspaces.get(key), item)
    elif hasattr(space, "low") and space.shape == () and _is_float(observation):
        _reject_continuous_observation(observation)


# ==== Transition caching ==========================================================================


# A deterministic state-action pair is cached as its result: (step, the next state's transitions).
# A stochastic one is (None, (the thresholds between its outcomes, the result of each outcome)).
type _CachedTransition = tuple[Step | None, Any]
type _CachedTransitions = dict[Action, _CachedTransition]


class _CachingSimulator:
    """Steps a world for one run. It samples as World.step does, but reads each pair only once."""

    def __init__(self, world: World) -> None:
        self.source = world
        self.truncated = False
        self.random = Random()
        # Each state is interned, so Q finds its key by identity without comparing.
        self.state_cache: dict[State, tuple[State, _CachedTransitions]] = {}
        self.transitions_by_outcomes: dict[tuple[Outcome, ...], _CachedTransition] = {}
        self.current_transitions: _CachedTransitions = {}
        self.last_step: Step = _get_first_start(world), 0.0, False
        # What the world returned, for check_world_unchanged to compare with.
        self.start_distribution = world._get_start_distribution()
        self.legal_actions_cache: dict[State, tuple[Action, ...]] = {}
        self.recorded_outcomes: dict[tuple[State, Action], Sequence[Outcome]] = {}

    def seed(self, seed: int | None) -> None:
        self.random.seed(_validate_seed(seed))

    def legal_actions(self, state: State) -> tuple[Action, ...]:
        if state not in self.legal_actions_cache:
            self.legal_actions_cache[state] = _get_legal_actions(self.source, state)
        return self.legal_actions_cache[state]

    def reset(self) -> State:
        state = self.start_distribution.sample_value(self.random)
        state, self.current_transitions = self.state_cache.setdefault(state, (state, {}))
        self.last_step = state, 0.0, False
        return state

    def step(self, action: Action) -> Step:
        try:
            step, transitions = self.current_transitions[action]
        except KeyError:
            step, transitions = self._cache_transition(action)
        if step is None:
            thresholds, results = transitions
            step, transitions = results[bisect(thresholds, self.random.random())]
        self.last_step = step
        self.current_transitions = transitions
        return step

    def check_world_unchanged(self) -> None:
        """Raise ValueError if the cache is hiding a change to the world."""
        if not _is_immutable_grid(self.source) and not all(self._iter_cache_matches()):
            raise ValueError(_WORLD_MODIFIED_MESSAGE)

    def _iter_cache_matches(self) -> Iterator[bool]:
        yield self.source._get_start_distribution() == self.start_distribution
        for state, actions in self.legal_actions_cache.items():
            yield set(self.source.legal_actions(state)) == set(actions)
        for (state, action), outcomes in self.recorded_outcomes.items():
            yield _get_validated_outcomes(self.source, state, action) == outcomes

    def _cache_transition(self, action: Action) -> _CachedTransition:
        state, _, done = self.last_step
        if done:
            raise ValueError(_EPISODE_ENDED_MESSAGE)
        _check_action_legal(state, action, self.legal_actions(state))
        outcomes = _get_validated_outcomes(self.source, state, action)
        if not _is_immutable_grid(self.source):
            self.recorded_outcomes.setdefault((state, action), outcomes)
        key = tuple(outcomes)
        if key not in self.transitions_by_outcomes:  # Pairs with equal outcomes share an entry.
            self.transitions_by_outcomes[key] = self._build_cached_transition(outcomes)
        return self.current_transitions.setdefault(action, self.transitions_by_outcomes[key])

    def _build_cached_transition(self, outcomes: Sequence[Outcome]) -> _CachedTransition:
        results = []
        for _, state, reward, done in outcomes:
            state, transitions = self.state_cache.setdefault(state, (state, {}))
            results.append(((state, reward, done), {} if done else transitions))
        if len(results) == 1:
            return results[0]
        probabilities = [probability for probability, _, _, _ in outcomes]
        return None, (_compute_sampling_thresholds(probabilities), tuple(results))


def _get_step_outcomes(world: World, state: State, action: Action) -> Sequence[Outcome]:
    """Return the validated outcomes for World.step. Only an immutable grid's are cached."""
    cached_outcomes = _get_outcome_cache(ref(world), state) if _is_immutable_grid(world) else {}
    if action not in cached_outcomes:
        _check_action_legal(state, action, _get_legal_actions(world, state))
        cached_outcomes[action] = _get_validated_outcomes(world, state, action)
    return cached_outcomes[action]


@lru_cache(2**14)
def _get_outcome_cache(world: ref[World], state: State) -> OutcomesByAction:
    """Return a dict for the caller to fill. The key is a weak reference, so it retains no world."""
    return {}


def _get_pickle_state(world: World) -> dict[str, Any]:
    """Return the attributes for a copy or a pickle, with no cache and no shared RNG state."""
    state: Any = object.__getstate__(world)
    _, slot_values = state if isinstance(state, tuple) else (state, {})
    attributes: dict[str, Any] = vars(world) | slot_values
    attributes.pop("_uniform_start_distribution", None)
    attributes.pop("_random", None)
    if world._seeded:
        attributes["_random"] = copy(world._random)
    return attributes


# ==== Transition models ===========================================================================


type _OutcomeTransform = Callable[[float, State, float, bool], Outcome]
_POLICY_ACTION = sentinel("_POLICY_ACTION")  # Unlike a string, it cannot equal a user's action.
_PROBABILITY_SUM_TOLERANCE = 1e-6


class _TabulatedWorld(World):
    """A source world with its transition model held in a dict."""

    def __init__(self, source: World, model: Model) -> None:
        self.source = source
        self.model = model
        self.start = source.start
        self.start_distribution = source._get_start_distribution()
        self.goals = source.goals
        self.actions = getattr(source, "actions", ())
        self.value_cache: dict[float, dict[State, float]] = {}  # a reward process's V, by gamma

    @property
    def gamma(self) -> float:  # type: ignore[override]
        return self.source.gamma  # Not copied, since a grid computes its default by a search.

    def outcomes(self, state: State, action: Action) -> Sequence[Outcome]:
        return self.model[state][action]

    def legal_actions(self, state: State) -> Sequence[Action]:
        return tuple(self.model.get(state, ()))

    def states(self) -> list[State]:
        return list(_get_declared_states(self.source))

    def _get_start_distribution(self) -> _Categorical:
        return self.start_distribution

    @cached_property
    def is_deterministic(self) -> bool:
        return all(len(outcomes) == 1 for row in self.model.values() for outcomes in row.values())

    @cached_property
    def goal_distances(self) -> dict[State, int]:
        """Each state's fewest possible steps to a goal or, if there are none, to termination."""
        targets = [_TERMINAL, *(goal for goal in self.goals if goal in self.model)]
        successors = _build_successor_graph(self.model, self.goals)
        return _compute_distances_to_targets(targets, successors)


class _RewardProcess(_TabulatedWorld):
    """A Markov reward process: a world whose only action, _POLICY_ACTION, follows a policy."""

    def list_outcomes(self) -> list[Outcome]:
        return [*row[_POLICY_ACTION] for row in self.model.values()]

    def transform_outcomes(self, transform: _OutcomeTransform) -> _RewardProcess:
        model: Model = {
            state: {_POLICY_ACTION: [transform(*outcome) for outcome in row[_POLICY_ACTION]]}
            for state, row in self.model.items()
        }
        return _RewardProcess(self, model)

    def transform_rewards(self, transform: Callable[[float], float]) -> _RewardProcess:
        return self.transform_outcomes(lambda p, s, reward, done: (p, s, transform(reward), done))

    def exclude_states(self, states: Collection[State]) -> _RewardProcess:
        return _RewardProcess(self, {s: row for s, row in self.model.items() if s not in states})


def _is_deterministic(world: _TabulatedWorld, epsilon: float) -> bool:
    """Return True if neither the transitions nor an epsilon-greedy policy is stochastic."""
    return world.is_deterministic and not epsilon


def _tabulate_world(world: World) -> _TabulatedWorld:
    if isinstance(world, _TabulatedWorld):
        return world
    return _TabulatedWorld(world, _build_model(world))


def _build_model(world: World) -> Model:
    """Return the transition model of the start states, of states(), and of all that they reach."""

    def expand_state(state: State) -> OutcomesByAction:
        actions = _require_legal_actions(world, state)
        return {action: _get_repeatable_outcomes(world, state, action) for action in actions}

    _check_transition_model(world)
    if isinstance(world, _TabulatedWorld):
        return world.model
    if isinstance(world, GridWorld):  # Its size is known before any slow work.
        last_cell = world.rows - 1, world.columns - 1
        _check_state_count(world.rows * world.columns - len(world.terrain), MAX_STATES, last_cell)
    acting_states = [s for s in _get_declared_states(world) if _get_legal_actions(world, s)]
    roots = [*world._get_start_distribution(), *map(_convert_to_builtin, acting_states)]
    return _build_reachable_model(roots, expand_state)


def _get_declared_states(world: World) -> Iterable[State]:
    return world.states() if callable(world.states) else ()  # A subclass may reuse the name.


def _build_reachable_model(
    roots: Iterable[State], expand_state: Callable[[State], OutcomesByAction]
) -> Model:
    """Return the transition model of the states reachable from roots, in breadth-first order."""
    interned_states = {state: state for state in roots}  # Dicts then find each key by identity.
    queue = list(interned_states)

    @cache  # Equal outcomes then share one tuple, and a smaller model is faster to sweep.
    def intern_outcome(outcome: Outcome) -> Outcome:
        probability, state, reward, done = outcome
        if not (done or state in interned_states):
            interned_states[state] = state
            queue.append(state)
            _check_state_count(len(queue), MAX_STATES, state)
        return probability, interned_states.get(state, state), reward, done

    _check_state_count(len(queue), MAX_STATES, queue[-1])
    model: Model = {}
    for state in queue:
        row = expand_state(state)
        model[state] = {action: tuple(map(intern_outcome, row[action])) for action in row}
    return model


def _get_repeatable_outcomes(world: World, state: State, action: Action) -> Sequence[Outcome]:
    """Return the validated outcomes, and reject sampling: one sample would stand for them all."""
    if _has_trusted_outcomes(world):
        return world.outcomes(state, action)
    outcomes = _list_outcomes(world, state, action)
    validated_outcomes = _validate_outcomes(state, action, outcomes)
    may_sample = type(world) not in (MDP, Rooms)
    if may_sample and outcomes != _list_outcomes(world, state, action):
        raise ValueError(
            f"state {state!r}, action {action!r}: outcomes returned two different results; list "
            "the distribution instead of sampling it, or write an env with reset and step"
        )
    return validated_outcomes


def _get_validated_outcomes(world: World, state: State, action: Action) -> Sequence[Outcome]:
    if _has_trusted_outcomes(world):
        return world.outcomes(state, action)
    return _validate_outcomes(state, action, _list_outcomes(world, state, action))


def _has_trusted_outcomes(world: World) -> TypeGuard[GridWorld | _TabulatedWorld]:
    """Return True if outcomes needs no validation. At slip 1, a grid lists a zero probability."""
    return world.slip < 1 if _is_immutable_grid(world) else isinstance(world, _TabulatedWorld)


def _list_outcomes(world: World, state: State, action: Action) -> Any:
    try:
        outcomes = world.outcomes(state, action)
        return list(outcomes) if hasattr(outcomes, "__iter__") else outcomes
    except Exception as error:
        error.add_note(f"in outcomes for state {state!r}, action {action!r}")
        raise


def _validate_outcomes(state: State, action: Action, outcomes: Any) -> list[Outcome]:
    """Return the outcomes with a nonzero probability, in built-in types and normalized to 1."""
    validated_outcomes = []
    total = 0.0
    try:
        for probability, next_state, reward, done in outcomes:
            if not (probability >= 0.0 and -_MAX_MAGNITUDE <= reward <= _MAX_MAGNITUDE):
                # One of these raises. Calling them for every outcome would be slow.
                _validate_float("reward", reward)
                _validate_float("probability", probability, 0, 1)
            if done is not False:
                done = _validate_bool("done", done)
            probability = float(probability)
            if probability:
                total += probability
                if type(next_state) not in _BUILTIN_HASHABLE_TYPES:  # This test saves a call.
                    next_state = _convert_to_builtin(next_state)
                validated_outcomes.append((probability, next_state, float(reward), done))
        if total == 1:
            return validated_outcomes
        _check_probability_sum("outcomes", total)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"state {state!r}, action {action!r}: {error}; outcomes must be "
            f"[(probability, next_state, reward, done), ...], got {reprlib.repr(outcomes)}"
        ) from None
    return [(p / total, s, reward, done) for p, s, reward, done in validated_outcomes]


def _check_probability_sum(name: str, total: float) -> None:
    if abs(total - 1) > _PROBABILITY_SUM_TOLERANCE:
        raise ValueError(f"the probabilities in {name} must sum to 1, got {total}")


class _Categorical(dict[Any, float]):
    """A validated {value: probability}, built from such a dict or from a single hashable value."""

    def __init__(self, name: str, distribution: Any) -> None:
        if _is_hashable(distribution):  # Even a mapping, such as a frozendict, is then one value.
            distribution = {distribution: 1}
        else:
            _check_type(name, distribution, Mapping, "one hashable value or {value: probability}")
        probabilities = {
            value: _validate_float(f"the probability of {value!r} in {name}", probability, 0, 1)
            for value, probability in distribution.items()
        }
        total = math.fsum(probabilities.values())
        _check_probability_sum(name, total)
        for value, probability in probabilities.items():
            if probability:
                self[_convert_to_builtin(value)] = probability / total
        self.support = list(self)
        self.thresholds = _compute_sampling_thresholds(self.values())

    def sample_value(self, rng: Random) -> Any:
        return self.support[bisect(self.thresholds, rng.random()) if self.thresholds else 0]


def _compute_sampling_thresholds(probabilities: Iterable[float]) -> tuple[float, ...]:
    """Return the cumulative probabilities but the last, for bisect to map a sample to an index."""
    return tuple(accumulate(probabilities))[:-1]


def _get_first_start(world: World) -> State:
    """Return the start state or, of several, the first. Paths begin there."""
    return next(iter(_Categorical("start", world.start)))


# ==== Solver acceleration =========================================================================


_ROUNDING_TOLERANCE = 1e-13  # Values with a smaller relative difference are equal.
_VALUE_TOLERANCE = 1e-6  # the relative error of value_iteration
_REVERSE_SWEEP_INTERVAL = 5
# The Gauss-Seidel sweeps before each extrapolation. A policy that may still change needs fewer.
_NEW_POLICY_SWEEPS = (10,)
_STABLE_POLICY_SWEEPS = (15, 15, 15)
_MIN_EXTRAPOLATION_RATIO = 0.5  # Below it, extrapolation gains less than another sweep.
_RATIO_TOLERANCE = 0.01  # An accurate extrapolation leaves about this share of the error.
_ELIMINATION_INTERVAL_FACTOR = 1.7  # the first interval in sweeps, over sqrt(state count)
_ELIMINATION_COST_RATIO = 3  # the elimination operations allowed per equation swept
_MIN_ABSORPTION = 1e-200  # It keeps an outflow from underflowing to 0.
_TERMINAL_INDEX = -1

# Under a fixed policy the Bellman equation is linear. (state_index, reward, terms, absorption)
# means V[state_index] = reward + sum(weight * V[i] for weight, i in terms). The absorption is 1
# minus the sum of the weights: what termination and discounting remove.
type _BellmanEquation = tuple[int, float, list[tuple[float, int]], float]


def _compute_convergence_tolerance(world: _TabulatedWorld, gamma: float, epsilon: float) -> float:
    """Return the relative change per sweep below which a value is within _VALUE_TOLERANCE."""
    if _is_deterministic(world, epsilon):  # Exact values then cost no more sweeps.
        return _ROUNDING_TOLERANCE
    return max(_VALUE_TOLERANCE * (1 - gamma), _ROUNDING_TOLERANCE)


class _SweepAccelerator:
    """Speeds up value iteration by modified policy iteration (compare Sutton & Barto, 4.6).

    Between Bellman sweeps it evaluates the greedy policy. Gauss-Seidel sweeps converge slowly where
    states mix slowly, and Gaussian elimination fills in where they are densely connected. So
    elimination is attempted at intervals, for about as long as the sweeps in the interval took.
    """

    def __init__(self, world: _TabulatedWorld, gamma: float, epsilon: float) -> None:
        self.model = world.model
        self.gamma = gamma
        self.epsilon = epsilon
        # Values propagate outward from the goals, so that order needs the fewest sweeps.
        nodes = dict.fromkeys(chain(world.goal_distances, reversed(self.model)))
        self.states = [state for state in nodes if state in self.model]
        self.index_by_state = {state: i for i, state in enumerate(self.states)}
        self.is_deterministic = _is_deterministic(world, epsilon)
        self.elimination_interval = _ELIMINATION_INTERVAL_FACTOR * math.sqrt(len(self.states))
        self.sweeps_since_elimination = 0
        self.previous_equations: list[_BellmanEquation] = []
        self.get_equation = cache(self._build_equation)
        self.seen_value_hashes: set[int] = set()

    def estimate_initial_value(self) -> float:
        """Return the value of a typical reward at every step, as when no goal is ever reached."""
        if self.gamma == 1:
            return 0.0
        first_outcomes = (next(iter(row.values()))[0] for row in self.model.values())
        return statistics.median(reward for _, _, reward, _ in first_outcomes) / (1 - self.gamma)

    def get_sweep_order(self, sweep_index: int) -> Iterable[State]:
        """Return the states by goal distance, periodically reversed for rewards far from goals."""
        is_reversed = sweep_index > 0 and sweep_index % _REVERSE_SWEEP_INTERVAL == 0
        return reversed(self.states) if is_reversed else self.states

    def is_stalled_by_rounding(self, V: dict[State, float]) -> bool:
        """Return True if an earlier sweep also began from V. Only rounding causes such a cycle."""
        value_hash = hash(array("d", V.values()).tobytes())
        has_recurred = value_hash in self.seen_value_hashes
        self.seen_value_hashes.add(value_hash)
        return has_recurred

    def evaluate_greedy_policy(self, V: dict[State, float], Q: Table, sweep_index: int) -> None:
        """Move V toward the values of Q's greedy policy, in place."""
        if sweep_index == 0:  # On many grids the first sweep is exact, and the second confirms it.
            return
        equations = [self.get_equation(s, _get_argmax_action(Q[s])) for s in self.states]
        values = [V[state] for state in self.states]
        values.append(0.0)  # at _TERMINAL_INDEX
        if not self._attempt_elimination(equations, values):
            is_policy_stable = equations == self.previous_equations
            for sweep_count in _STABLE_POLICY_SWEEPS if is_policy_stable else _NEW_POLICY_SWEEPS:
                self.sweeps_since_elimination += sweep_count
                if _iterate_with_extrapolation(equations, values, sweep_count):
                    self.sweeps_since_elimination = 0  # Elimination is not needed.
                    break
        self.previous_equations = equations
        V.update(zip(self.states, values))

    def _attempt_elimination(self, equations: list[_BellmanEquation], values: list[float]) -> bool:
        if self.is_deterministic:  # With one successor per state, nothing fills in.
            return _solve_by_elimination(equations, values, budget=inf)
        # Include the sweeps that this elimination would replace.
        sweep_count = self.sweeps_since_elimination + sum(_NEW_POLICY_SWEEPS)
        if sweep_count < self.elimination_interval:
            return False
        budget = _ELIMINATION_COST_RATIO * sweep_count * len(equations)
        is_solved = _solve_by_elimination(equations, values, budget)
        self.sweeps_since_elimination = 0
        self.elimination_interval = sweep_count / 2 if is_solved else sweep_count * 2
        return is_solved

    def _build_equation(self, state: State, action: Action) -> _BellmanEquation:
        """Return the Bellman equation of an action, with its self-transitions solved for."""
        gamma = self.gamma
        expected_reward = 0.0
        absorption = 1 - gamma
        terms = []
        outcomes = _mix_outcomes(self.model[state], {action: 1}, self.epsilon)
        for probability, next_state, reward, done in outcomes:
            expected_reward += probability * reward
            if done:
                absorption += gamma * probability
            elif next_state != state:
                terms.append((gamma * probability, self.index_by_state[next_state]))
        outflow = absorption + sum([weight for weight, _ in terms])
        terms = [(weight / outflow, i) for weight, i in terms]
        return self.index_by_state[state], expected_reward / outflow, terms, absorption / outflow


def _iterate_with_extrapolation(
    equations: list[_BellmanEquation], values: list[float], sweep_count: int
) -> bool:
    """Run Gauss-Seidel sweeps, then Aitken extrapolation. Return True if that was accurate.

    The slowest error decays geometrically, at a ratio near gamma, so the rest of that series is
    added at once. The lowest ratio of any state is used, since a fitted one can overshoot. At a
    gamma near 1, an overshoot makes loops look optimal, and the solver then cycles.
    """
    for _ in range(sweep_count - 2):
        _run_gauss_seidel_sweep(equations, values)
    first_values = values.copy()
    _run_gauss_seidel_sweep(equations, values)
    second_values = values.copy()
    _run_gauss_seidel_sweep(equations, values)
    ratios = []
    for first, second, third in zip(first_values, second_values, values):
        if abs(second - first) > _ROUNDING_TOLERANCE * abs(second):
            ratio = (third - second) / (second - first)
            if ratio < _MIN_EXTRAPOLATION_RATIO:
                return False
            ratios.append(ratio)
    if not ratios:  # The values have converged.
        return True
    min_ratio = min(ratios)
    if min_ratio < 1:
        factor = min_ratio / (1 - min_ratio)
        values[:] = [new + factor * (new - old) for old, new in zip(second_values, values)]
    return max(ratios) - min_ratio < _RATIO_TOLERANCE * (1 - min_ratio)


def _run_gauss_seidel_sweep(equations: Iterable[_BellmanEquation], values: list[float]) -> None:
    for state_index, value, terms, _ in equations:
        for weight, i in terms:
            value += weight * values[i]
        values[state_index] = value


def _solve_by_elimination(
    equations: list[_BellmanEquation], values: list[float], budget: float
) -> bool:
    """Solve for values by sparse Gaussian elimination. Return False past budget operations."""
    rewards = {state: reward for state, reward, _, _ in equations}
    weights: dict[int, dict[int, float]] = {state: defaultdict(float) for state in rewards}
    dependents: dict[int, set[int]] = defaultdict(set)  # the equations that mention each state
    for state, _, terms, absorption in equations:
        for weight, successor in [*terms, (absorption or _MIN_ABSORPTION, _TERMINAL_INDEX)]:
            weights[state][successor] += weight
            dependents[successor].add(state)
    queue = sorted((0, state) for state in rewards)
    eliminated: list[_BellmanEquation] = []
    while queue:
        estimated_cost, state = heappop(queue)
        row = weights[state]
        cost = len(dependents[state]) * len(row)
        if cost > estimated_cost:  # The cheapest pivot first (Markowitz ordering) limits fill-in.
            heappush(queue, (cost, state))
            continue
        budget -= cost
        if budget < 0:
            return False
        row.pop(state, None)
        outflow = sum(row.values())  # This is 1 - the self-weight, without cancellation error.
        rewards[state] /= outflow
        for successor in row:
            row[successor] /= outflow
            dependents[successor] |= dependents[state]
            dependents[successor].discard(state)
        for dependent in dependents[state] - {state}:
            factor = weights[dependent].pop(state)
            rewards[dependent] += factor * rewards[state]
            for successor, weight in row.items():
                weights[dependent][successor] += factor * weight
        eliminated.append((state, rewards[state], [(w, i) for i, w in row.items()], 0.0))
    _run_gauss_seidel_sweep(reversed(eliminated), values)  # back substitution
    return True


# ==== Tie-breaking ================================================================================


def _break_ties_toward_goals(world: _TabulatedWorld, Q: Table) -> Table:
    """Of tied actions, make one that nears a goal greedy: discounting may have erased the goal."""
    distances = world.goal_distances
    unreachable_distance = len(Q) + 2

    def compute_distance(state: State, action: Action) -> float:
        """Return the expected distance to a goal after an action."""
        outcomes = world.model[state][action]
        successors = _list_successors(outcomes, world.goals)
        return sum(
            probability * distances.get(successor, unreachable_distance)
            for (probability, _, _, _), successor in zip(outcomes, successors)
        )

    for state, row in Q.items():
        if len(row) == 1:
            continue
        greedy_action = _get_argmax_action(row)
        first_successor = _list_successors(world.model[state][greedy_action], world.goals)[0]
        distance = distances.get(state, unreachable_distance)
        if distances.get(first_successor, unreachable_distance) >= distance:
            is_tied = partial(math.isclose, row[greedy_action], rel_tol=_ROUNDING_TOLERANCE)
            tied_actions = [action for action, value in row.items() if is_tied(value)]
            if len(tied_actions) > 1:
                _force_greedy_action(row, min(tied_actions, key=partial(compute_distance, state)))
    return Q


def _force_greedy_action(row: Row, action: Action) -> None:
    """Lower each action that the argmax would prefer to one ulp below the given action's value."""
    while (greedy_action := _get_argmax_action(row)) != action:
        if not math.isfinite(row[action] - row[greedy_action]):
            return
        row[greedy_action] = math.nextafter(row[action], -inf)


# ==== Undiscounted problems =======================================================================


_GAMMA_NEAR_ONE = 1 - 1e-11  # It changes no value visibly, but gives delay a cost.
_LOWER_GAMMA = _GAMMA_NEAR_ONE**100
_DIVERGENCE_FACTOR = 1000  # A value diverges if it changes by this many rewards between the two.
_UNBOUNDED_RETURN_MESSAGE = "gamma must be below 1 in this world: at 1, the return is unbounded"


def _is_terminating_reward_process(world: _TabulatedWorld) -> bool:
    """Return True if the world has no choice of action, and terminates with probability 1."""
    return isinstance(world, _RewardProcess) and not _find_nonterminating_states(world)


def _find_nonterminating_states(process: _RewardProcess) -> list[State]:
    """Return the states from which no terminal transition is reachable."""
    distances = _compute_distances_to_targets([_TERMINAL], _build_successor_graph(process.model))
    return [state for state in process.model if state not in distances]


def _solve_undiscounted(world: _TabulatedWorld, epsilon: float) -> Table:
    """Return Q* at gamma 1, where a zero-cost self-transition ties with the optimal action.

    So the policy is selected at a gamma just below 1, and then evaluated at 1. This recurses
    through value_iteration, until each call has a gamma below 1 or a process that terminates.
    """
    if isinstance(world, _RewardProcess):
        V = _solve_nonterminating_process(world)
        return {state: {_POLICY_ACTION: value} for state, value in V.items()}
    Q = value_iteration(world, _GAMMA_NEAR_ONE, epsilon)
    V = _solve_reward_process(_induce_reward_process(world, Q, epsilon, roots=world.model), 1)
    if any(V[start] == inf for start in world.start_distribution):
        raise ValueError(_UNBOUNDED_RETURN_MESSAGE)
    for state, row in Q.items():
        greedy_action = _get_argmax_action(row)
        for action, outcomes in world.model[state].items():
            value = sum(
                probability * (reward if done else reward + V[next_state])
                for probability, next_state, reward, done in outcomes
            )
            row[action] = _validate_return(value)
        _force_greedy_action(row, greedy_action)
    return Q


def _solve_nonterminating_process(process: _RewardProcess) -> dict[State, float]:
    """Return the values at gamma 1 of a process that may never terminate. Some may be infinite.

    The states that cannot terminate, the tail, are evaluated first, just below gamma 1. Their
    finite values then become terminal rewards, which leaves a process that terminates.
    """
    tail = process.exclude_states(process.model.keys() - _find_nonterminating_states(process))
    tail_V = _solve_reward_process(tail, _GAMMA_NEAR_ONE)
    infinite_V = _find_infinite_values(process, tail, tail_V)

    def absorb_tail_value(probability: float, state: State, reward: float, done: bool) -> Outcome:
        if not done and state in tail_V:
            return probability, state, reward + tail_V[state], True
        return probability, state, reward, done

    bounded_process = process.exclude_states(infinite_V).transform_outcomes(absorb_tail_value)
    return _solve_reward_process(bounded_process, 1) | infinite_V


def _find_infinite_values(
    process: _RewardProcess, tail: _RewardProcess, tail_V: dict[State, float]
) -> dict[State, float]:
    """Return inf or -inf for each state that can reach one whose value diverges near gamma 1."""
    lower_gamma_V = _solve_reward_process(tail, _LOWER_GAMMA)
    diverging_states: dict[float, list[State]] = {-inf: [], inf: []}
    for state, row in tail.model.items():
        change = tail_V[state] - lower_gamma_V[state]
        max_abs_reward = max(abs(reward) for _, _, reward, _ in row[_POLICY_ACTION])
        if abs(change) > _DIVERGENCE_FACTOR * max_abs_reward > 0:
            diverging_states[math.copysign(inf, change)].append(state)
    successors = _build_successor_graph(process.model)
    infinite_V: dict[State, float] = {}
    for limit, states in diverging_states.items():
        for state in _compute_distances_to_targets(states, successors):
            infinite_V[state] = _validate_return(infinite_V.get(state, 0.0) + limit)
    return infinite_V


def _validate_return(value: float) -> float:
    if math.isnan(value):  # It is the sum of an unbounded gain and an unbounded loss.
        raise ValueError(_UNBOUNDED_RETURN_MESSAGE)
    return value


# ==== Graph search ================================================================================


_TERMINAL = sentinel("_TERMINAL")  # the node after termination at a goal, or anywhere if no goals
_NONGOAL_TERMINAL = sentinel("_NONGOAL_TERMINAL")


def _disable_slip(world: World) -> World:
    """Return the world whose transitions a path takes: for a grid, a copy with slip 0."""
    if isinstance(world, GridWorld) and world.slip:
        world = copy(world)
        object.__setattr__(world, "slip", 0.0)
    return world


def _resolve_path_start(world: World, start: State) -> State:
    _check_transition_model(world)
    if start is None:
        return _get_first_start(world)
    if isinstance(world, GridWorld):
        return _validate_cell("start", start, (world.rows, world.columns), world.terrain, ["goal"])
    return _convert_to_builtin(start)


def _iter_path_transitions(world: World, state: State) -> Iterator[tuple[Action, *Step]]:
    """Yield (action, next_state, reward, done) for each transition that a path may take."""
    for action in _get_legal_actions(world, state):
        outcomes = _get_repeatable_outcomes(world, state, action)
        if len(outcomes) > 1 and isinstance(world, GridWorld):  # A subclass has made it stochastic.
            outcomes = [_select_nominal_outcome(world, state, action)]
        for _, next_state, reward, done in outcomes:
            if not _is_failure_transition(world, state, action, next_state, done):
                yield action, next_state, reward, done


def _is_failure_transition(
    world: World, state: State, action: Action, next_state: State, done: bool
) -> bool:
    """Return True if a transition terminates away from the goals, or enters a hole or a cliff."""
    if done and world.goals:
        return next_state not in world.goals
    if not isinstance(world, GridWorld):
        return False
    if next_state == world.start and action in world.moves:
        return world.terrain.get(world._compute_next_cell(state, *world.moves[action])) == "cliff"
    return world.terrain.get(next_state) == "hole"


def _select_nominal_outcome(
    world: World, state: State, action: Action, visited: Collection[State] = ()
) -> Outcome:
    """Return the outcome that a path takes: the intended move on a grid, or else the likeliest.

    Outcomes with the same successor pool their probability, and a self-transition ranks last. Ties
    go to a successor that is not in visited, and then to the higher reward.
    """
    outcomes = _get_repeatable_outcomes(world, state, action)
    if len(outcomes) == 1:
        return outcomes[0]
    priorities: dict[tuple[State, bool], float] = defaultdict(float)
    for probability, next_state, _, done in outcomes:
        priorities[next_state, done] += probability
    priorities[state, False] = -inf
    if isinstance(world, GridWorld) and action in world.moves:
        intended_cell = world._compute_next_cell(state, *world.moves[action])
        priorities[intended_cell, False] = priorities[intended_cell, True] = inf

    def rank_outcome(outcome: Outcome) -> tuple[float, ...]:
        _, next_state, reward, done = outcome
        return round(priorities[next_state, done], 9), next_state not in visited, reward, not done

    return max(outcomes, key=rank_outcome)


def _reconstruct_path(state: State, parents: dict[State, State]) -> list[State]:
    """Return the path from the start of a search to a state. The start is its own parent."""
    path = [state]
    while parents[path[-1]] != path[-1]:
        path.append(parents[path[-1]])
    return path[::-1]


def _convert_path_to_policy(world: World, path: list[State]) -> Policy:
    world = _disable_slip(world)
    policy = {}
    for state, next_state in pairwise(path):
        for action, successor, _, _ in _iter_path_transitions(world, state):
            if successor == next_state:
                policy[state] = action
    return policy


def _find_random_start_cells(world: GridWorld) -> list[Cell]:
    """Return the free cells with a path to a goal, or all free cells if there are no goals."""
    cells = [cell for cell in world.states() if cell not in world.goals]
    if not world.goals:
        return cells
    world_without_slip = _disable_slip(world)
    successors = {
        cell: [successor for _, successor, _, _ in _iter_path_transitions(world_without_slip, cell)]
        for cell in cells
    }
    distances = _compute_distances_to_targets(world.goals, successors)
    return [cell for cell in distances if cell in successors]


def _compute_max_start_distance(world: GridWorld) -> int:
    """Return the shortest path length from the farthest start that can reach a goal.

    It reads moves and terrain, not outcomes, which may depend on the gamma that this determines.
    """
    if not world.goals:
        return 0
    if world.random_start:
        successors = {cell: _list_neighbors(world, cell) for cell in world.states()}
        return max(_compute_distances_to_targets(world.goals, successors).values())
    starts = world._explicit_start_distribution
    return max(_compute_a_star_distance(world, start) for start in starts)


def _compute_a_star_distance(world: GridWorld, start: Cell) -> int:
    """Return the fewest steps to a goal, or 0 if none is reachable. A* skips most of a large grid.

    The heuristic is the Manhattan distance to the goals' bounding box.
    """
    max_step_distance = max(abs(rows) + abs(columns) for rows, columns in world.moves.values())
    max_step_distance += max(map(abs, world.wind), default=0)
    goal_rows, goal_columns = zip(*world.goals)
    top, bottom = min(goal_rows), max(goal_rows)
    left, right = min(goal_columns), max(goal_columns)
    queue = [(0, 0, 0, start)]  # priority, heuristic, cost, cell
    best_costs = {start: 0}
    while queue:
        _, _, cost, cell = heappop(queue)
        if cell in world.goals:
            return cost
        next_cost = cost + 1
        for neighbor in _list_neighbors(world, cell):
            if next_cost < best_costs.get(neighbor, inf):
                best_costs[neighbor] = next_cost
                row, column = neighbor
                heuristic = max(top - row, 0, row - bottom) + max(left - column, 0, column - right)
                priority = next_cost * max_step_distance + heuristic
                heappush(queue, (priority, heuristic, next_cost, neighbor))
    return 0


def _list_neighbors(world: GridWorld, cell: Cell) -> list[Cell]:
    offsets = world.moves.values()
    cells = [world._compute_next_cell(cell, rows, columns) for rows, columns in offsets]
    return [cell for cell in cells if world.terrain.get(cell) in (None, "goal")]


def _build_successor_graph(model: Model, goals: Collection[State] = ()) -> dict[State, list[State]]:
    return {state: _list_successors(chain(*row.values()), goals) for state, row in model.items()}


def _list_successors(outcomes: Iterable[Outcome], goals: Collection[State]) -> list[State]:
    """Return the node that each outcome leads to: a state, _TERMINAL or _NONGOAL_TERMINAL."""
    successors = []
    for _, state, _, done in outcomes:
        if done:
            state = _TERMINAL if state in goals or not goals else _NONGOAL_TERMINAL
        successors.append(state)
    return successors


def _compute_distances_to_targets(
    targets: Iterable[State], successors: Mapping[State, Iterable[State]]
) -> dict[State, int]:
    """Return each state's distance to the nearest target, by reverse breadth-first search.

    The nearest states come first. A state that cannot reach a target is omitted.
    """
    predecessors = defaultdict(list)
    for state, next_states in successors.items():
        for next_state in next_states:
            predecessors[next_state].append(state)
    distances = dict.fromkeys(targets, 0)
    queue = list(distances)
    for state in queue:
        for predecessor in predecessors[state]:
            if predecessor not in distances:
                distances[predecessor] = distances[state] + 1
                queue.append(predecessor)
    return distances


# ==== Grid construction ===========================================================================


type _Shape = tuple[int, int]  # rows, columns
type _Terrain = Mapping[Cell, str]
_GRID_SETTINGS = {
    "size", "rows", "columns", "start", "goal", "goals", "walls", "holes", "cliffs", "terrain",
    "slip", "wind", "step_reward", "goal_reward", "hazard_reward", "rewards", "mask", "terminal",
    "random_start", "gamma", "moves",
}  # fmt: skip


def _is_immutable_grid(world: World) -> TypeGuard[GridWorld]:
    """Return True for a GridWorld itself. A subclass may have mutable state or other outcomes."""
    return type(world) is GridWorld


def _get_read_only_attributes(world: GridWorld) -> Collection[str]:
    return _GRID_SETTINGS | {"actions"} if _is_immutable_grid(world) else _GRID_SETTINGS


def _check_attribute_conflicts(world: GridWorld, **arguments: Any) -> None:
    """Reject a subclass's attribute that the constructor's argument would silently override."""
    for name, argument in arguments.items():
        attribute = getattr(world, name, None)
        if attribute is not getattr(World, name, None) and attribute != argument:
            raise TypeError(f"{name} is set by an argument of GridWorld, not by an attribute")


def _validate_grid_shape(size: Any) -> _Shape:
    description = "an integer, or (rows, columns)"
    pair = (size, size) if isinstance(size, Integral) else size
    rows, columns = _convert_argument("size", pair, _convert_to_cell, description)
    if rows < 1 or columns < 1:
        raise ValueError(f"size must be at least 1 by 1, got {size}")
    _check_cell_count(rows * columns, f"size {size}")
    return rows, columns


def _validate_goal_cells(goal: Any) -> frozenset[Cell]:
    description = "a (row, column) cell, or a collection of cells"
    items = _collect_items("goal", goal, lambda item: item, description)
    is_single_cell = items and isinstance(items[0], Real)
    return frozenset(_validate_cells("goal", [tuple(items)] if is_single_cell else items))


def _build_terrain(shape: _Shape, **cells_by_kind: Iterable[Cell]) -> _Terrain:
    """Return the kind of each cell that is not floor."""
    terrain: dict[Cell, str] = {}
    for kind, cells in cells_by_kind.items():
        for cell in _validate_cells(kind + "s", cells):
            _check_cell_position(kind, cell, shape, terrain, [kind])
            terrain[cell] = kind
    return frozendict(terrain)


def _build_cell_rewards(
    shape: _Shape, terrain: _Terrain, goal: Any, rewards: Any
) -> Mapping[Cell, float]:
    """Return {cell: reward} from goal, if that is a mapping, and then from rewards."""
    goal_rewards = goal if isinstance(goal, Mapping) else {}
    rewards_by_cell = {}
    for cell, reward in chain(goal_rewards.items(), _validate_reward_mapping(rewards).items()):
        cell = _validate_cell("rewards key", cell, shape, terrain, ["goal", "hole", "cliff"])
        rewards_by_cell[cell] = _validate_float(f"the reward for {cell}", reward)
    return frozendict(rewards_by_cell)


def _validate_reward_mapping(rewards: Any) -> dict[Any, Any]:
    return {} if rewards is None else _convert_argument("rewards", rewards, dict, "{cell: reward}")


def _build_start_distribution(shape: _Shape, terrain: _Terrain, start: Any) -> _Categorical:
    pairs = start.items() if isinstance(start, Mapping) else [(start, 1)]
    distribution = {_validate_cell("start", cell, shape, terrain): p for cell, p in pairs}
    return _Categorical("start", distribution)


def _validate_wind(wind: Iterable[int], column_count: int) -> tuple[int, ...]:
    strengths = tuple(_collect_items("wind", wind, index, "a collection of integers"))
    if strengths and len(strengths) != column_count:
        raise ValueError(f"wind must have {column_count} integers, got {reprlib.repr(wind)}")
    return strengths


def _validate_cell(
    name: str, value: Any, shape: _Shape, terrain: _Terrain, allowed_kinds: Collection[str] = ()
) -> Cell:
    cell = _convert_argument(name, value, _convert_to_cell, "a (row, column) cell")
    _check_cell_position(name, cell, shape, terrain, allowed_kinds)
    return cell


def _validate_cells(name: str, values: Any) -> list[Cell]:
    return _collect_items(name, values, _convert_to_cell, "a collection of (row, column) cells")


def _convert_to_cell(value: Any) -> Cell:
    row, column = value
    return index(row), index(column)


def _check_cell_position(
    name: str, cell: Cell, shape: _Shape, terrain: _Terrain, allowed_kinds: Collection[str]
) -> None:
    """Require a cell to be on the grid, and to be floor or one of allowed_kinds."""
    row, column = cell
    row_count, column_count = shape
    if not (0 <= row < row_count and 0 <= column < column_count):
        raise ValueError(f"{name} {cell} is off the {row_count}x{column_count} grid")
    if cell in terrain and terrain[cell] not in allowed_kinds:
        raise ValueError(f"{name} {cell} is on a {terrain[cell]}")


def _find_off_grid_states(world: GridWorld, states: Iterable[State]) -> set[State]:
    """Return the keys of a user's table that are not cells within the grid."""
    rows, columns = range(world.rows), range(world.columns)
    return {
        key
        for key in states
        if not (isinstance(key, tuple) and len(key) == 2 and key[0] in rows and key[1] in columns)
    }


# ==== Map parsing =================================================================================


type _Legend = dict[str, str]  # {symbol: kind}
type _SymbolRows = Mapping[int, Sequence[str]]  # {line number: the row's symbols}

_MAX_BYTES_PER_CELL = 16  # enough for a delimiter and a number in full
_SYMBOL_BY_KIND = {"floor": ".", "wall": "#", "start": "S", "goal": "G", "hole": "H", "cliff": "C"}
_DEFAULT_LEGEND = dict.fromkeys("Ff ", "floor") | {
    **{symbol: kind, symbol.lower(): kind} for kind, symbol in _SYMBOL_BY_KIND.items()
}
_MOVING_AI_LEGEND = dict.fromkeys(".GS", "floor") | dict.fromkeys("@OTW", "wall")
_MOVING_AI_HEADER_PATTERN = (
    r"(?i)\s*(?:type .*\n\s*)?height\s+(?P<height>\d+)\s+width\s+(?P<width>\d+)\s+map\b"
)
_KIND_WITH_REWARD_PATTERN = (
    r"(?P<kind>floor|start|goal|hole|cliff) *: *(?P<reward>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
)
_CELL_KINDS_HINT = f"one of {', '.join(_SYMBOL_BY_KIND)}, or a kind and its reward, as in floor:-5"


class _ParsedMap(NamedTuple):
    shape: _Shape
    cells_by_kind: defaultdict[str, list[Cell]]  # without floor
    rewards_by_cell: dict[Cell, float]
    markers_by_kind: dict[str, str]  # how this format marks a kind, if it can


def _parse_map(text: str, user_legend: Mapping[str, str]) -> _ParsedMap:
    _check_type("text", text, str, 'one string: read a file, or join a list of rows with "\\n"')
    _check_type("legend", user_legend, Mapping, "a dict {symbol: kind}")
    line_count = max(text.count("\n"), text.count("\r") / 2)
    _check_cell_count(max(len(text) / _MAX_BYTES_PER_CELL, line_count))
    text = re.sub("\r\r?\n|\r", "\n", text.removeprefix("\ufeff"))
    user_kinds, rewards_by_symbol = _parse_legend(user_legend)
    if header := re.match(_MOVING_AI_HEADER_PATTERN, text):
        legend = _MOVING_AI_LEGEND | user_kinds
        rows = _parse_moving_ai_rows(text, header, legend)
    else:
        legend = _DEFAULT_LEGEND | user_kinds
        rows = _parse_rows(text.split("\n"), legend)
    return _collect_cells(rows, legend, rewards_by_symbol)


def _parse_legend(user_legend: Mapping[str, str]) -> tuple[_Legend, dict[str, float]]:
    """Split a user's legend into {symbol: kind} and {symbol: reward}."""
    legend = {}
    rewards_by_symbol = {}
    for key, kind in user_legend.items():
        match = re.fullmatch(_KIND_WITH_REWARD_PATTERN, str(kind))
        if not (isinstance(key, str) and (match or str(kind) in _SYMBOL_BY_KIND)):
            raise ValueError(f"legend has {key!r}: {kind!r}; map a string to {_CELL_KINDS_HINT}")
        symbol = _normalize_symbol(key) or key
        legend[symbol] = match["kind"] if match else kind
        if match:
            rewards_by_symbol[symbol] = float(match["reward"])
    return legend, rewards_by_symbol


def _parse_moving_ai_rows(text: str, header: re.Match[str], legend: _Legend) -> list[Sequence[str]]:
    """Return the rows below a Moving AI header, without any note that follows them."""
    height, width = int(header["height"]), int(header["width"])
    blank_header = "\n" * header.group().count("\n")  # Errors then show the file's line numbers.
    lines = (blank_header + text[header.end() :]).split("\n")
    trailing_indices = [i for i, line in enumerate(lines) if line.strip()][height:]
    if trailing_indices and not set(lines[trailing_indices[0]].strip()) <= legend.keys():
        del lines[trailing_indices[0] :]
    rows = _parse_rows(lines, legend)
    shape = len(rows), len(rows[0])
    if shape != (height, width):
        raise ValueError(f"the header has height {height}, width {width}; the map is {shape}")
    return rows


def _parse_rows(lines: list[str], legend: _Legend) -> list[Sequence[str]]:
    """Return the symbols of each row, validated to be a rectangle of symbols in the legend."""
    rows = _tokenize_map(lines, legend)
    _check_outer_rows(rows, legend)
    first = min(rows)
    width = len(rows[first])
    for number, symbols in rows.items():
        if len(symbols) != width:
            raise ValueError(f"line {number} has {len(symbols)} cells; line {first} has {width}")
    for number, symbols in rows.items():
        if unknown_symbols := set(symbols).difference(legend):
            symbol = min(unknown_symbols, key=symbols.index)
            position = f"line {number}, column {symbols.index(symbol) + 1}"
            raise ValueError(f"{position}: {_format_unknown_symbol_error(symbol)}")
    return list(rows.values())


def _tokenize_map(lines: list[str], legend: _Legend) -> _SymbolRows:
    """Split lines into symbols: at a CSV delimiter, at spaces, or at every character."""
    delimiters = [delimiter for delimiter in "\t;," if delimiter not in legend]
    padding = " " if "" in legend else " " + "".join(delimiters)
    nonblank_lines = {number: line for number, line in enumerate(lines, 1) if line.strip(padding)}
    if not nonblank_lines:
        raise ValueError("the map is empty")
    indent = min(len(line) - len(line.lstrip(padding)) for line in nonblank_lines.values())
    rows = {number: line[indent:].rstrip(padding) for number, line in nonblank_lines.items()}
    widest_row = max(rows.values(), key=len)
    for delimiter in delimiters:
        has_delimiter = (delimiter in line for line in nonblank_lines.values())
        if delimiter in widest_row and 2 * sum(has_delimiter) >= len(rows):
            _check_cell_count(len(rows) * (widest_row.count(delimiter) + 1))
            csv_lines = {n: line[indent:].rstrip(" ") for n, line in nonblank_lines.items()}
            csv_rows = _tokenize_csv_rows(csv_lines, delimiter, legend)
            symbols = {*row for row in csv_rows.values()} - {""}
            if "" in legend or any(legend.get(symbol, "floor") == "floor" for symbol in symbols):
                return csv_rows
            # No symbol is floor, so empty cells may be. Keep them, for the caller to report.
            csv_lines = {n: line.strip(" ") for n, line in enumerate(lines, 1) if line.strip(" ")}
            return _tokenize_csv_rows(csv_lines, delimiter, legend | {"": "floor"})
    word_count = len(widest_row.split())
    _check_cell_count(len(rows) * word_count)
    if word_count > 1 and _is_space_delimited(rows.values(), legend):
        return _normalize_delimited_rows({number: row.split() for number, row in rows.items()})
    _check_cell_count((max(rows) - min(rows) + 1) * len(widest_row))
    return _tokenize_character_rows(lines, rows, slice(indent, indent + len(widest_row)), legend)


def _tokenize_csv_rows(lines: dict[int, str], delimiter: str, legend: _Legend) -> _SymbolRows:
    """Split CSV lines. Unless the legend defines an empty cell, drop empty rows and margins."""
    reader = csv.reader(lines.values(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = {number: row for number, row in zip(lines, reader) if any(row) or "" in legend}
    except csv.Error as error:
        raise ValueError(f"line {[*lines][reader.line_num - 1]} is not CSV: {error}") from None
    if not rows:
        return {min(lines): [""]}
    indices = (i for row in rows.values() for i, cell in enumerate(row) if cell or "" in legend)
    width = max(indices) + 1
    return _normalize_delimited_rows({number: row[:width] for number, row in rows.items()})


def _is_space_delimited(rows: Collection[str], legend: _Legend) -> bool:
    """Return True if spaces delimit cells: no two symbols touch, and floor has its own symbol."""
    words = {_normalize_symbol(word) for row in rows for word in set(row.split())}
    is_rectangular = len({len(row.split()) for row in rows}) == 1
    for word in words:
        # In a rectangle of words, one with an unknown character may be a single unknown symbol.
        may_be_symbol = word in legend or (is_rectangular and not set(word) <= legend.keys())
        if len(word) > 1 and not may_be_symbol:
            return False
    if any(legend.get(word, "floor") == "floor" for word in words):
        return True
    if re.search(r"\S \S", "\n".join(rows)) and not any(row[1::2].strip() for row in rows):
        raise ValueError("the map's spaces may be floor or delimiters: write . or remove them")
    return False


def _tokenize_character_rows(
    lines: list[str], nonblank_rows: _SymbolRows, span: slice, legend: _Legend
) -> _SymbolRows:
    """Return the rows of a map with one character per cell, which occupies span of each line."""
    symbols = {*row for row in nonblank_rows.values()}
    floor_symbols = {symbol for symbol in symbols if legend.get(symbol) == "floor"}
    space_may_be_floor = " " in floor_symbols or not floor_symbols
    blank_row = " " * span.stop if space_may_be_floor else None
    numbers = [n for n, line in enumerate(lines, 1) if n in nonblank_rows or line == blank_row]
    rows = {number: lines[number - 1][span] for number in range(min(numbers), max(numbers) + 1)}
    if floor_symbols <= {" "} and any(" " in row for row in rows.values()):
        # Spaces are the only floor, and editors strip them from the ends of lines.
        rows = {number: row.ljust(span.stop - span.start) for number, row in rows.items()}
        has_right_margin = all(lines[number - 1][span.stop :] for number in nonblank_rows)
        left_edge = [row[0] for row in rows.values() if span.start]
        right_edge = [row[-1] for row in rows.values() if has_right_margin]
        if any(legend.get(symbol) != "wall" for symbol in left_edge + right_edge):
            raise ValueError("the spaces beside the map may be floor: write . or remove them")
    return rows


def _normalize_delimited_rows(rows: dict[int, list[str]]) -> _SymbolRows:
    """Normalize each symbol. Reject what may be the header or the index that pandas writes."""
    first_row = [cell for cell in rows[min(rows)] if cell]
    first_column = [row[0] for row in rows.values()]
    for cells, min_length in (first_row, 2), (first_column, 3):
        if len(cells) >= min_length and cells == [str(i) for i in range(len(cells))]:
            raise ValueError(
                "the first line or column counts 0, 1, ... like a header or an index: save the map "
                "without those or, if they are cells, write the 0 as 0.0"
            )
    return {number: [*map(_normalize_symbol, row)] for number, row in rows.items()}


@lru_cache
def _normalize_symbol(cell: str) -> str:
    """Return a delimited cell without its quotes, and 1.0 or 1.000e+00 as 1."""
    cell = re.sub(r'^"(.*)"$', r"\1", cell.strip())
    is_float = re.fullmatch(r"-?\d+(\.\d*|(\.\d*)?[eE][-+]\d+)", cell)
    return f"{float(cell):g}" if is_float else cell


def _check_outer_rows(rows: _SymbolRows, legend: _Legend) -> None:
    """Reject a first or last line that is not a row: advice to extend the legend would mislead."""
    numbers = list(rows)
    top_half = numbers[: len(rows) // 2] or numbers
    bottom_half = numbers[len(rows) // 2 :]
    for number, opposite_half in (min(rows), bottom_half), (max(rows), top_half):
        symbols = [symbol for symbol in rows[number] if symbol.strip()]
        if any(symbol not in legend and "[" in symbol for symbol in symbols):
            raise ValueError(f"line {number} has brackets: remove them, and write one row per line")
        known_symbols = set(legend).union(*(rows[other] for other in opposite_half))
        unknown_symbols = [symbol for symbol in symbols if symbol not in known_symbols]
        if 2 * len(unknown_symbols) >= len(symbols) and len(set("".join(unknown_symbols))) > 1:
            raise ValueError(f"line {number} looks like a title or header, not a row of the map")


def _format_unknown_symbol_error(symbol: str) -> str:
    if not symbol:
        option = "--legend '=floor' (legend={'': 'floor'} in Python)"
        return f"the cell is empty; if all empty cells are floor, at the edges too, pass {option}"
    return (
        f"unknown symbol {reprlib.repr(symbol)}; if it is one cell, pass --legend SYMBOL=KIND "
        f"(legend= in Python), where KIND is {_CELL_KINDS_HINT}"
    )


def _collect_cells(
    rows: list[Sequence[str]], legend: _Legend, rewards_by_symbol: dict[str, float]
) -> _ParsedMap:
    cells_by_kind = defaultdict(list)
    rewards_by_cell = {}
    for row, symbols in enumerate(rows):
        for column, symbol in enumerate(symbols):
            if legend[symbol] != "floor":
                cells_by_kind[legend[symbol]].append((row, column))
            if symbol in rewards_by_symbol:
                rewards_by_cell[row, column] = rewards_by_symbol[symbol]
    markers_by_kind = {kind: symbol for symbol, kind in reversed(legend.items())}
    return _ParsedMap((len(rows), len(rows[0])), cells_by_kind, rewards_by_cell, markers_by_kind)


def _merge_map_options(parsed_map: _ParsedMap, options: dict[str, Any]) -> dict[str, Any]:
    """Return GridWorld's options: the user's, extended with the cells of the map."""
    cells_by_kind = parsed_map.cells_by_kind
    rewards_by_cell = parsed_map.rewards_by_cell
    if options.get("start") is None:
        starts = cells_by_kind["start"]
        if len(starts) != 1:
            hint = _format_marker_hint(parsed_map, "start")
            raise ValueError(f"the map has {len(starts)} starts: {hint}")
        options["start"] = starts[0]
    if options.get("goal") is None:
        if not cells_by_kind["goal"]:
            raise ValueError(f"the map has no goal: {_format_marker_hint(parsed_map, 'goal')}")
        options["goal"] = cells_by_kind["goal"]
    else:  # An overridden goal becomes floor, without its reward.
        remaining_cells = rewards_by_cell.keys() - cells_by_kind["goal"]
        rewards_by_cell = {cell: rewards_by_cell[cell] for cell in remaining_cells}
    for kind in ("wall", "hole", "cliff"):
        name = kind + "s"
        options[name] = cells_by_kind[kind] + _validate_cells(name, options.get(name, ()))
    if rewards_by_cell:
        options["rewards"] = rewards_by_cell | _validate_reward_mapping(options.get("rewards"))
    return options


def _format_marker_hint(parsed_map: _ParsedMap, kind: str) -> str:
    hint = f"pass --{kind} R,C ({kind}= in Python)"
    marker = parsed_map.markers_by_kind.get(kind)
    return f"mark one {marker!r}, or {hint}" if marker else hint


# ==== Image parsing ===============================================================================


type _Pixel = tuple[int, int]  # x, y
type _Color = tuple[int, int, int, int]  # red, green, blue, opacity
_EXIF_ORIENTATION_TAG = 0x0112
_SQUARE_CELL_TOLERANCE = 0.05
_DARK_LUMA = 128  # of 255
_MAX_LINE_CONTRAST = 96  # Resizing and compression vary a ruled line's luma by less than this.


def _parse_image(image: Any, size: int | _Shape) -> _ParsedMap:
    """Classify each cell of a Pillow image by its center pixel. The start is the top left."""
    shape = _validate_grid_shape(size)
    _check_image(image, shape)
    row_count, column_count = shape
    pixels = image.convert("RGBA").load()
    xs = [int((column + 0.5) * image.width / column_count) for column in range(column_count)]
    ys = [int((row + 0.5) * image.height / row_count) for row in range(row_count)]
    cells_by_kind = defaultdict(list, start=[(0, 0)])
    for (row, y), (column, x) in product(enumerate(ys), enumerate(xs)):
        cells_by_kind[_classify_pixel(pixels[x, y])].append((row, column))
    floor_cells = cells_by_kind.pop("floor", [])
    if (image.height, image.width) != shape:
        _check_no_thin_walls(pixels, xs, ys, floor_cells)
    return _ParsedMap(shape, cells_by_kind, {}, {"goal": "red"})


def _check_image(image: Any, shape: _Shape) -> None:
    if not hasattr(image, "getexif"):
        raise TypeError(f"image must be from PIL.Image.open, got {reprlib.repr(image)}")
    row_count, column_count = shape
    if image.getexif().get(_EXIF_ORIENTATION_TAG, 1) > 1:
        raise ValueError("the image has an EXIF rotation: pass PIL.ImageOps.exif_transpose(image)")
    swapped_shape = column_count, row_count
    if _has_square_cells(image, swapped_shape) and not _has_square_cells(image, shape):
        raise ValueError(f"size is (rows, columns), got {shape}; the image fits {swapped_shape}")
    if row_count > image.height or column_count > image.width:
        raise ValueError(f"size {shape} has more cells than the image has pixels")
    if image.mode.startswith(("I", "F")) and max(image.convert("F").getextrema()) > 255:
        raise ValueError("the image is 16-bit or deeper: save it with 8 bits per channel")


def _has_square_cells(image: Any, shape: _Shape) -> bool:
    row_count, column_count = shape
    cell_height, cell_width = image.height / row_count, image.width / column_count
    return math.isclose(cell_height, cell_width, rel_tol=_SQUARE_CELL_TOLERANCE)


def _check_no_thin_walls(pixels: Any, xs: list[int], ys: list[int], cells: list[Cell]) -> None:
    """Reject a boundary between two rows or columns that is dark in part, unlike a ruled line."""
    centers = {(row, column): (xs[column], ys[row]) for row, column in cells}
    max_offset = 2 * min(xs[0], ys[0]) // 3  # a third of a cell
    crossings_by_boundary = defaultdict(list)
    for (row, column), center in centers.items():
        neighbors = {("row", row): (row + 1, column), ("column", column): (row, column + 1)}
        for boundary, neighbor in neighbors.items():
            if neighbor in centers:
                luma = _measure_line_luma(pixels, center, centers[neighbor], max_offset)
                crossings_by_boundary[boundary].append((luma, (row, column), neighbor))
    for crossings in crossings_by_boundary.values():
        min_luma, cell, neighbor = min(crossings)
        max_luma, _, _ = max(crossings)
        if min_luma < _DARK_LUMA and max_luma - min_luma > _MAX_LINE_CONTRAST:
            raise ValueError(
                f"the image has a dark line thinner than a cell, between {cell} and {neighbor}: "
                f"crop any margin or, for thin walls, pass a larger size than {len(ys), len(xs)}"
            )


def _measure_line_luma(pixels: Any, center: _Pixel, next_center: _Pixel, max_offset: int) -> float:
    """Return the lowest luma that three parallel segments all cross. Text rarely meets them all."""
    x, y = center
    next_x, next_y = next_center
    min_lumas = []
    for offset in 0, -max_offset, max_offset:
        if y == next_y:
            segment = product(range(x, next_x), [y + offset])
        else:
            segment = product([x + offset], range(y, next_y))
        min_lumas.append(min(map(_compute_luma, map(pixels.__getitem__, segment))))
    return max(min_lumas)


@lru_cache
def _classify_pixel(color: _Color) -> str:
    red, green, blue, opacity = color
    is_brown = 3 * (green - blue) >= red - blue
    if opacity >= 128 and red > max(100, 2 * green, 2 * blue) and not is_brown:
        return "goal"
    return "wall" if _compute_luma(color) < _DARK_LUMA else "floor"


@lru_cache
def _compute_luma(color: _Color) -> float:
    """Return the brightness, from 0 to 255. A transparent pixel is white."""
    red, green, blue, opacity = color
    return 0.299 * red + 0.587 * green + 0.114 * blue if opacity >= 128 else 255


# ==== Q-table input ===============================================================================


class _ArrayLike(Protocol):
    def tolist(self) -> Any: ...


def _coerce_q_or_policy(env: Any, value: Any) -> Table:
    """Return a Q-table or a policy as a mapping for _get_action_values, if it fits env.

    A dict is not copied, and its rows are not parsed until they are read.
    """
    Q: Table = _convert_array_to_dict(value)
    if not isinstance(Q, Mapping):
        cause = f"Q must be a Q-table, as from `Q, rewards = ...`, got {_format_table_preview(Q)}"
        if hasattr(Q, "to_numpy"):
            cause = "Q is a DataFrame: pass its sort_index().to_numpy(), or to_dict('index')"
        _raise_table_error(env, cause, TypeError)
    try:
        _get_action_values(Q, next(iter(Q), None))  # The first row reveals a table of strings.
    except TypeError as error:
        if len(shape := _get_array_shape(value)) > 2:
            _raise_table_error(env, f"Q has shape {shape}")
        _raise_table_error(env, str(error), TypeError)
    _check_table_compatibility(env, value, Q)
    return Q


def _coerce_table_to_score(world: World, value: Any) -> Table:
    """Also reject keys in another indexing scheme, which would be scored as unvisited states."""
    Q = _coerce_q_or_policy(world, value)
    unknown_states, missing_states = _find_state_mismatch(world, Q)
    # A full table indexed from 1 lacks only state 0, which may be unreachable, as in Taxi.
    if unknown_states and Q.keys() != set(range(1, len(world.states()) + 1)):
        reachable_states = _induce_reward_process(world, {}, epsilon=1).model
        missing_states = [state for state in missing_states if state in reachable_states]
    if unknown_states and missing_states:
        raise ValueError(
            f"Q has state {unknown_states[0]!r}, which env cannot have, and lacks state "
            f"{missing_states[0]!r}; indices start at 0, and a grid's states are (row, column)"
        )
    return Q


def _coerce_q_table(env: Any, value: Any) -> Table:
    """Return a Q-table as a mapping for _get_action_values. Reject a policy: it has no values."""
    Q = _coerce_q_or_policy(env, value)
    first_row = next(iter(Q.values()), {})
    if not isinstance(_convert_array_to_dict(first_row), Mapping):
        raise TypeError(f"Q must have a row of values for each state, got {reprlib.repr(value)}")
    return Q


def _convert_array_to_dict(value: Any, array_type: Any = list) -> Any:
    """Return an array as {index: item}, and a mapping or anything else unchanged."""
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, array_type) or hasattr(items, "items"):
        return items
    labels = value.keys() if hasattr(value, "keys") else count()  # A pandas Series has its own.
    return dict(zip(labels, items))


def _get_action_values(Q: Table, state: State) -> Row:
    """Return a state's row without NaN entries. A policy's row holds only its action."""
    row = Q.get(state, {})
    if type(row) is not dict:
        row = _convert_array_to_dict(row)
        if not isinstance(row, Mapping):
            return {row: inf}
    try:
        may_have_nan = math.isnan(sum(row.values()))
    except TypeError:
        preview = _format_table_preview(row)
        raise TypeError(f"Q's values must be numbers, got {preview} in state {state!r}") from None
    if may_have_nan:
        return {action: value for action, value in row.items() if not math.isnan(value)}
    return row


def _copy_initial_q_table(env: Any, value: Any) -> Table:
    """Return a copy of a Q-table to resume from, in built-in types and with only legal actions."""
    if value is None:
        return {}
    Q = _coerce_q_table(env, value)
    # An undeclared action may come from another world, but in a transposed table it is a state.
    legal_Q = _filter_legal_actions(env, Q, check_declared=_has_actions_as_keys(env, Q))
    unknown_states, _ = _find_state_mismatch(env, legal_Q)
    for state in unknown_states:  # With these, the trained table could not be scored.
        del legal_Q[state]
    initial_Q = {
        _convert_to_builtin(state): {_convert_to_builtin(a): float(row[a]) for a in row}
        for state, row in legal_Q.items()
    }
    if not initial_Q and any(_get_action_values(Q, state) for state in Q):
        _raise_table_error(env, f"Q shares no action with env, got {_format_table_preview(value)}")
    return initial_Q


def _filter_legal_actions(env: Any, Q: Table, *, check_declared: bool = False) -> Table:
    """Return Q without its illegal actions, and without the rows that this leaves empty."""
    filtered_Q = {}
    for state in Q:
        row = _get_action_values(Q, state)
        legal_actions = _get_legal_actions_if_known(env, state)
        if legal_actions is not None and not legal_actions.issuperset(row):
            if check_declared:
                _check_actions_declared(env, Q, state, legal_actions)
            row = {action: value for action, value in row.items() if action in legal_actions}
        if row:
            filtered_Q[state] = row
    return filtered_Q


def _drop_illegal_actions(env: Any, Q: Table, state: State, legal_actions: list[Action]) -> Row:
    """Return a row that the agent must act on, without its illegal actions."""
    _check_actions_declared(env, Q, state, legal_actions)
    row = _get_action_values(Q, state)
    illegal_actions = row.keys() - legal_actions
    if len(illegal_actions) == len(row):
        kind = "a Q-table" if isinstance(_convert_array_to_dict(Q[state]), Mapping) else "a policy"
        raise ValueError(
            f"Q, read as {kind}, has no legal action in state {state!r}: "
            f"expected one of {legal_actions}, got {[*row]}"
        )
    return {action: value for action, value in row.items() if action not in illegal_actions}


def _get_legal_actions_if_known(env: Any, state: State) -> set[Action] | None:
    """Return the legal actions in one of a table's states, or None if env declares none."""
    if not hasattr(env, "legal_actions"):
        return set(_get_declared_actions(env)) or None
    try:
        return set(_convert_to_builtin(_get_legal_actions(env, state)))
    except LookupError:  # An array has rows for terminal states too, which a world need not accept.
        return set()


def _get_declared_actions(env: Any) -> list[Action]:
    actions = getattr(env, "actions", ())
    return [*map(_convert_to_builtin, actions)] if isinstance(actions, Collection) else []


# ==== Q-table compatibility =======================================================================


class _AxisSpec(NamedTuple):
    """The states or the actions of an env, as one axis of an array."""

    required: Collection[Any]  # empty if unknown
    optional: Iterable[Any]


def _check_table_compatibility(env: Any, value: Any, Q: Table) -> None:
    """Validate a dict by its keys and an array by its shape. Q is value, converted to a dict."""
    state = _require_shared_state(env, value, Q) if Q else None
    if shape := _get_array_shape(value):
        _check_array_shape(env, shape)
    elif Q and any(row_shape := _get_array_shape(Q[state])):  # One row represents a dict's rows.
        length, *_ = row_shape
        legal_actions = _get_legal_actions_if_known(env, state) or ()
        # If env declares no actions, no row is too long.
        axis = _AxisSpec(legal_actions, _get_declared_actions(env) or range(length))
        if not _is_valid_axis_length(length, axis):
            _raise_table_error(env, f"Q's row at {state!r} has length {length}")


def _require_shared_state(env: Any, value: Any, Q: Table) -> State:
    """Return a state of Q that env may have and, if env is a world, whose row is usable there."""
    cause = "Q shares no state with env"
    for state in _iter_shared_states(env, Q):
        row = _get_action_values(Q, state) if _has_transition_model(env) else {}
        if not row or not row.keys().isdisjoint(_get_legal_actions(env, state)):
            return state
        cause = "Q shares no action with env"
    cause += f", got {_format_table_preview(value)}{_suggest_transpose(env, Q)}"
    _raise_table_error(env, cause, suggest_arrays=not hasattr(value, "keys"))


def _iter_shared_states(env: Any, Q: Table) -> Iterator[State]:
    """Yield the states of Q that may be env's. The start comes first, which avoids a search."""
    if _has_transition_model(env):
        yield from filter(Q.__contains__, [_get_first_start(env)])
        states = env.states() if isinstance(env, GridWorld) else _build_model(env)
        yield from filter(Q.__contains__, states)
    elif isinstance(env, _ObservedEnv):
        yield from filter(env._is_possible_observation, Q)
    else:
        yield from Q


def _find_state_mismatch(env: Any, Q: Table) -> tuple[list[State], list[State]]:
    """Return Q's states that env cannot have, and env's that Q lacks.

    The first list is empty if the second is, since padding around a complete table is harmless.
    """
    unknown_states = set()  # Any other env may have any state.
    if isinstance(env, GridWorld):
        unknown_states = _find_off_grid_states(env, Q)
    elif isinstance(env, (MDP, Rooms)):
        unknown_states = set(Q).difference(env.states())
    if not unknown_states:
        return [], []
    missing_states = [s for s in env.states() if s not in Q and _get_legal_actions(env, s)]
    if not missing_states:
        return [], []
    state_axis, _ = _build_axis_specs(env)  # This is slow, but also has the terminal states.
    unknown_states.difference_update(state_axis.required, state_axis.optional)
    return [state for state in Q if state in unknown_states], missing_states


def _check_actions_declared(
    env: Any, Q: Table, state: State, legal_actions: Collection[Action]
) -> None:
    """Reject a dict row with an action that env does not declare. Array rows are exempt."""
    row = Q[state]
    if hasattr(row, "keys") and (illegal_actions := set(row.keys()).difference(legal_actions)):
        declared_actions = _get_declared_actions(env)
        # If env declares no actions, an illegal one may just be masked.
        if declared_actions and (undeclared := illegal_actions.difference(declared_actions)):
            action = next(filter(undeclared.__contains__, row.keys()))
            raise ValueError(
                f"Q has action {action!r} in state {state!r}, but env's actions are "
                f"{reprlib.Repr(maxlist=20).repr(declared_actions)}{_suggest_transpose(env, Q)}"
            )


def _suggest_transpose(env: Any, Q: Table) -> str:
    hint = "; Q's keys are the actions, so it may need a transpose"
    return hint if _has_actions_as_keys(env, Q) else ""


def _has_actions_as_keys(env: Any, Q: Table) -> bool:
    return Q.keys() == set(_get_declared_actions(env))


def _check_table_not_flat(value: Any) -> None:
    """Reject a dict of floats, such as {(state, action): value}. It would read as a policy."""
    Q = _convert_array_to_dict(value) if hasattr(value, "keys") else None  # a dict or a Series
    entries = Q.values() if isinstance(Q, Mapping) else ()
    if all(isinstance(entry, Real) for entry in entries) and any(map(_is_float, entries)):
        expected = "nested, as in {state: {action: value}}"
        raise ValueError(f"Q must be {expected}, got the flat {_format_table_preview(value)}")


def _check_array_shape(env: Any, shape: tuple[int, ...]) -> None:
    axes = _build_axis_specs(env)
    if not all(map(_is_valid_axis_length, shape, axes)):
        cause = f"Q has shape {shape}"
        row_count, *_ = shape
        state_axis, action_axis = axes
        if shape == (len(action_axis.required), len(state_axis.required)):
            cause += ", so it may need a transpose"
        is_custom_world = isinstance(env, World) and not isinstance(env, (MDP, Rooms))
        if is_custom_world and 0 < len(state_axis.required) < row_count:
            cause += "; if env has states that the start cannot reach, list them in states()"
        _raise_table_error(env, cause)


def _get_array_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of a list or an array, by its widest row. Anything else has shape ()."""
    if isinstance(value, (list, array)):
        return len(value), *_get_array_shape(max(value, key=length_hint, default=None))
    return () if hasattr(value, "keys") else tuple(getattr(value, "shape", ()))


def _build_axis_specs(env: Any) -> tuple[_AxisSpec, _AxisSpec]:
    """Return env's states and its actions, as far as they are known."""
    declared_actions = _get_declared_actions(env)
    if _has_transition_model(env):
        with suppress(ValueError):  # A world that is too large to tabulate can still be stepped.
            model = env.table if isinstance(env, MDP) else _build_model(env)
            acting_states = {state for state, row in model.items() if row}
            outcomes = (*chain(*row.values()) for row in model.values())
            next_states = (next_state for _, next_state, _, _ in outcomes)
            other_states = chain(_get_declared_states(env), env.goals, next_states)
            action_axis = _AxisSpec(set().union(*model.values()), declared_actions)
            return _AxisSpec(acting_states, other_states), action_axis
    states = env._observation_range if isinstance(env, _ObservedEnv) else ()
    return _AxisSpec(states, ()), _AxisSpec(declared_actions, ())


def _is_valid_axis_length(length: int, axis: _AxisSpec) -> bool:
    """Return True if range(length) covers the required indices, and its last index is in use."""
    if not axis.required:
        return True
    last_index = length - 1
    covers_required = set(range(length)).issuperset(axis.required)
    return covers_required and (last_index in axis.required or last_index in axis.optional)


def _raise_table_error(
    env: Any, cause: str, error_type: type[Exception] = ValueError, *, suggest_arrays: bool = True
) -> NoReturn:
    """Raise an error with the cause, and with the forms of table that would fit env."""
    states = []
    actions = _get_declared_actions(env)
    if _has_transition_model(env):
        states = [_get_first_start(env)]
        actions = _require_legal_actions(env, *states)
    elif isinstance(env, _ObservedEnv):
        states = [*env._observation_range[:1]] or [env._example_observation]
    example_state = next(map(repr, states), "state")
    example_action = next(map(repr, actions), "action")
    forms = [f"rows nested in a dict such as {{{example_state}: {{{example_action}: ...}}}}"]
    if suggest_arrays and all(map(_is_index, states)):
        state_axis, action_axis = _build_axis_specs(env)
        row_count = _format_axis_length(state_axis, placeholder="states")
        column_count = _format_axis_length(action_axis, placeholder="actions")
        if row_count and column_count:
            forms.append(f"a table of shape ({row_count}, {column_count}) indexed from 0")
        if row_count:
            forms.append(f"a flat policy of shape ({row_count},) as from ravel()")
    raise error_type(f"{cause}; expected {', or '.join(forms)}") from None


def _format_table_preview(value: Any) -> str:
    """Return the beginning of a table as it is read, and its shape if it is an array."""
    preview = textwrap.shorten(reprlib.repr(_convert_array_to_dict(value)), 70, placeholder=" ...")
    shape = _get_array_shape(value)
    return f"an array of shape {shape}, read as {preview}" if shape else preview


def _format_axis_length(axis: _AxisSpec, placeholder: str) -> str | None:
    """Return an axis's full length; placeholder if unknown; None if its keys are not indices."""
    if not axis.required:
        return placeholder
    if not all(map(_is_index, axis.required)):
        return None
    return str(int(max(filter(_is_index, chain(axis.required, axis.optional)))) + 1)


def _is_float(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Integral)


def _is_index(value: Any) -> bool:
    return isinstance(value, Real) and value == abs(value) and value % 1 == 0


# ==== Stochastic policy input =====================================================================


_ROUNDED_DECIMALS = 4  # A number with at most this many was probably typed or rounded by a person.
_ROUNDED_SUM_TOLERANCE = 0.02
_REPEATABILITY_SAMPLES = 9


def _resolve_policy(
    world: World, Q: TableLike | PolicyFunction, gamma: float | None
) -> Table | PolicyFunction:
    """Return a validated function or table. Reject a table that could be action probabilities."""
    _check_transition_model(world)
    if callable(Q):
        if Q(_get_first_start(world)) is None and all(Q(s) is None for s in _build_model(world)):
            raise ValueError("Q shares no state with env: it returns None for every state")
        return Q
    table = _coerce_table_to_score(world, Q)
    if _is_ambiguous_table(table):
        gammas = {gamma, world.gamma}
        if not any(_matches_optimal_q_values(world, table, candidate) for candidate in gammas):
            raise ValueError(
                "Q's rows could be values or probabilities: for values pass greedy_policy(Q); for "
                "probabilities, a function from a state to its row, like Q.get or `lambda s: Q[s]`"
            )
    return table


def _is_ambiguous_table(Q: Table) -> bool:
    """Return True if every row could be probabilities, and that policy would not be greedy."""
    has_stochastic_row = False
    for state in Q:
        nonzero_values = [value for value in _get_action_values(Q, state).values() if value]
        if nonzero_values and not _is_probability_like(nonzero_values):
            return False
        has_stochastic_row |= len(nonzero_values) > 1
    return has_stochastic_row


def _is_probability_like(values: list[float]) -> bool:
    """Return True if values are non-negative and sum to 1, within their decimals' rounding."""
    if min(values) < 0:
        return False
    is_float32 = array("f", values).tolist() == values
    precision = 7 if is_float32 else 12  # Further decimals are representation error.
    fractions = [f"{float(value):.{precision}f}".partition(".")[-1] for value in values]
    decimals = max(len(fraction.rstrip("0")) for fraction in fractions)
    rounding_error = max(len(values) / 10**decimals, _PROBABILITY_SUM_TOLERANCE)
    tolerance = _ROUNDED_SUM_TOLERANCE if decimals <= _ROUNDED_DECIMALS else rounding_error
    return round(abs(sum(values) - 1), 9) <= tolerance


def _matches_optimal_q_values(world: World, Q: Table, gamma: float | None) -> bool:
    """Return True if Q equals Q* to _ROUNDED_DECIMALS decimals."""
    try:
        optimal_Q = value_iteration(world, gamma)
    except ValueError:  # Q* does not exist at this gamma.
        return False
    return all(
        abs(_get_action_values(Q, state).get(action, inf) - value) < 10**-_ROUNDED_DECIMALS
        for state, row in optimal_Q.items()
        for action, value in row.items()
    )


def _query_policy_function(
    policy: PolicyFunction, state: State, legal_actions: list[Action]
) -> dict[Action, float]:
    """Return the validated {action: probability} that a policy function gives in a state."""
    try:
        result = _convert_array_to_dict(policy(state))
    except Exception as error:
        error.add_note(f"in the policy function for state {state!r}")
        raise
    if isinstance(result, Mapping):
        result = dict(result)  # Even a hashable mapping is a distribution here.
    is_all_zero = isinstance(result, Mapping) and not any(result.values())
    is_unvisited = is_all_zero or (result is None and None not in legal_actions)
    name = f"the policy at {state!r}"
    distribution = _Categorical(name, legal_actions[0] if is_unvisited else result)
    # If the function samples an action, one sample would stand for its whole distribution.
    if any(_convert_array_to_dict(policy(state)) != result for _ in range(_REPEATABILITY_SAMPLES)):
        raise ValueError(f"Q samples its action at {state!r}: return {{action: probability}}")
    for action in distribution:
        _check_action_legal(state, action, legal_actions)
    return distribution


# ==== Argument validation =========================================================================


_MAX_MAGNITUDE = 1e30  # of a reward or a value, so that no sum overflows
_BUILTIN_HASHABLE_TYPES = {int, str, bool, float, frozenset, type(None)}


def _validate_float(
    name: str, value: Any, low: float = -_MAX_MAGNITUDE, high: float = _MAX_MAGNITUDE
) -> float:
    try:
        if low <= value <= high:  # NaN fails every comparison, so it is rejected too.
            return float(value)
    except TypeError, ValueError:
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}") from None
    raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")


def _validate_int(name: str, value: Any, low: int) -> int:
    integer = _convert_argument(name, value, index, "an integer")
    _validate_float(name, integer, low, 1e18)
    return integer


def _validate_bool(name: str, value: Any) -> bool:
    """Return value as a bool. A true value other than 1 is probably another argument or field."""
    if value and value != 1:
        error_type = ValueError if isinstance(value, Real) else TypeError
        raise error_type(f"{name} must be True or False, got {reprlib.repr(value)}")
    return bool(value)


def _validate_seed(seed: Any) -> int | None:
    return None if seed is None else _convert_argument("seed", seed, index, "an integer or None")


def _check_type(name: str, value: Any, expected_type: Any, description: str) -> None:
    if not isinstance(value, expected_type):
        raise TypeError(f"{name} must be {description}, got {reprlib.repr(value)}")


def _convert_argument[T](name: str, value: Any, convert: Callable[[Any], T], description: str) -> T:
    """Return convert(value). If that fails, name the parameter, what it must be, and the value."""
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"{name} must be {description}, got {reprlib.repr(value)}") from None


def _resolve_gamma(env: Any, gamma: float | None) -> float:
    if gamma is None:
        gamma = env.gamma if isinstance(env, World) else World.gamma
    return _validate_float("gamma", gamma, 0, 1)


def _iter_schedule(name: str, rate: Rate) -> Iterator[float]:
    """Return an iterator over a rate's validated value for each episode."""
    if callable(rate):
        return (_validate_float(f"{name}({episode})", rate(episode), 0, 1) for episode in count())
    return cycle([_validate_float(name, rate, 0, 1)])


def _collect_items[T](
    name: str, values: Any, convert_item: Callable[[Any], T], description: str
) -> list[T]:
    """Return the converted items of an iterable, which may be infinite or a one-time iterator."""
    if isinstance(values, str):
        raise TypeError(f"{name} must be {description}, got {reprlib.repr(values)}")
    items = list(islice(_convert_argument(name, values, iter, description), MAX_CELLS + 1))
    _check_cell_count(len(items), name)
    original = values if isinstance(values, Collection) else items
    return _convert_argument(name, original, lambda _: [*map(convert_item, items)], description)


def _require_hashable(value: Any) -> Any:
    hash(value)
    return value


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _convert_to_builtin(value: Any) -> Any:
    """Return a state or an action in hashable built-in types, so that repr can store Q."""
    if type(value) in _BUILTIN_HASHABLE_TYPES:
        return value
    if type(value) is tuple:
        is_flat = _BUILTIN_HASHABLE_TYPES.issuperset(map(type, value))
        return value if is_flat else tuple(map(_convert_to_builtin, value))
    converted = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(converted, dict) and not isinstance(converted, Hashable):
        converted = sorted(converted.items())
    is_sequence = type(converted) in (tuple, list)
    items = converted if is_sequence else [converted]
    if not isinstance(value, Hashable) and float in map(type, items):
        _reject_continuous_observation(value)
    return tuple(map(_convert_to_builtin, items)) if is_sequence else converted


def _reject_continuous_observation(observation: Any) -> NoReturn:
    raise TypeError(
        f"observations must be discrete, got {reprlib.repr(observation)}; give them an integer "
        "type, as with gymnasium.wrappers.TransformObservation(env, lambda x: numpy.round(10 * x)"
        ".astype(int), None) or, if bounded, use DiscretizeObservation"
    )


def _get_legal_actions(env: Any, state: State) -> tuple[Action, ...]:
    try:
        actions = env.legal_actions(state)
        if hasattr(actions, "__iter__"):
            return tuple(actions)
    except Exception as error:
        if not isinstance(env, _CachingSimulator):  # Its own call has added the note.
            error.add_note(f"in legal_actions for state {state!r}")
        raise
    raise TypeError(
        "env.actions, or the result of legal_actions(state), must be a collection of actions, "
        f"got {reprlib.repr(actions)} in state {state!r}"
    )


def _require_legal_actions(env: Any, state: State) -> list[Action]:
    """Return the legal actions in a state where the agent must act."""
    actions = list(_convert_to_builtin(_get_legal_actions(env, state)))
    if not actions:
        raise ValueError(f"state {reprlib.repr(state)} has no legal action, but done is false")
    return actions


def _check_action_legal(state: State, action: Action, legal_actions: Sequence[Action]) -> None:
    if action not in legal_actions:
        expected = f"expected one of {[*legal_actions]}"
        raise ValueError(f"action {action!r} is illegal in state {state!r}; {expected}")


def _check_cell_count(cell_count: float, name: str = "the map") -> None:
    if cell_count > MAX_CELLS:
        limit = f"{MAX_CELLS:,} cells or, as text, {_MAX_BYTES_PER_CELL * MAX_CELLS // 10**6} MB"
        raise ValueError(f"{name} is too large: the limit is {limit}")


def _check_state_count(state_count: int, limit: int, last_state: State) -> None:
    if state_count > limit:
        raise ValueError(
            f"the world is too large: the limit is {limit:,} states, and the last one reached is "
            f"{reprlib.repr(last_state)}; with goals, shortest_path or --exact on a map without "
            "slip, rewards or gamma may still find a path"
        )


def _has_transition_model(env: Any) -> bool:
    """Return True if env is a World whose outcomes describe all of its dynamics."""
    return isinstance(env, World) and (type(env).reset, type(env).step) == (World.reset, World.step)


def _check_transition_model(env: Any) -> None:
    if not isinstance(env, World):
        raise TypeError(
            f"env {reprlib.repr(env)} has no transition model: pass an instance of a World, such "
            "as WORLDS['lake']() or, from Gymnasium, MDP(env.unwrapped.P, start)"
        )
    if not _has_transition_model(env):
        raise TypeError(
            f"{type(env).__name__} overrides step or reset, so its transition model is unknown: "
            "override outcomes, or set start, instead"
        )


# ==== Text rendering ==============================================================================


# All of it is ASCII, so that it prints under any encoding.
_ARROW_BY_ACTION = {"up": "^", "down": "v", "left": "<", "right": ">"}
_HEATMAP_CHARACTERS = ",:;=*%@"  # from low to high
_CURVE_MARKERS = "*o+x%="
_CHART_HEIGHT = 11


def format_values(env: Any, Q: TableLike, width: int = 80) -> str:
    """Render each cell's highest value: as numbers if they fit the width, or else as a heat map.

    Q may also be {state: value}, as from policy_values. If env is not a grid, list the values.
    """
    width = _validate_int("width", width, 1)
    V, descriptions = _coerce_state_values(env, Q)
    if not isinstance(env, GridWorld):
        return _wrap_lines((f"{state!r}: {text}" for state, text in zip(V, descriptions)), width)
    V = _filter_free_cells(env, V)
    goal_markers = dict.fromkeys(env.goals, "G")
    for decimals in (2, 1):
        labels = {cell: f"{value:.{decimals}f}" for cell, value in V.items()}
        cell_width = max(map(len, labels.values()), default=0) + 1
        if cell_width * env.columns <= width or not V:
            return _render_grid(env, goal_markers | labels, width, cell_width)
    values = sorted(V.values())  # Ranks separate distant cells, whose values are nearly equal.
    levels = _HEATMAP_CHARACTERS
    markers = {cell: levels[len(levels) * bisect_left(values, V[cell]) // len(V)] for cell in V}
    legend = f"low {values[0]:.5g}  {' '.join(levels)}  {values[-1]:.5g} high (by rank)"
    return _render_grid(env, markers | goal_markers, width) + "\n" + _wrap_lines([legend], width)


def _coerce_state_values(env: Any, value: TableLike) -> tuple[Mapping[State, Any], Iterator[str]]:
    """Return V from state values or from a Q-table, and a description of each state's entry."""
    V = _convert_array_to_dict(value)
    if isinstance(V, Mapping) and all(isinstance(item, Real) for item in V.values()):
        _check_table_compatibility(env, value, {state: {} for state in V})  # It has no actions.
        return V, (f"{state_value:.5g}" for state_value in V.values())
    Q = _filter_legal_actions(env, _coerce_q_table(env, value), check_declared=True)
    V = {state: max(row.values()) for state, row in Q.items()}
    return V, ("  ".join(f"{action!r}={row[action]:.5g}" for action in row) for row in Q.values())


def format_curves(
    curves: Mapping[str, Sequence[float]], window: int | None = None, width: int = 80
) -> str:
    """Plot learning curves, {name: rewards}, as moving averages over window episodes.

    The default window is a tenth of the shortest curve.
    """
    _check_type("curves", curves, Mapping, "a dict {name: rewards}")
    curves = {name: _validate_curve(f"curves[{name!r}]", curves[name]) for name in curves}
    width = _validate_int("width", width, 1)
    lengths = [len(rewards) for rewards in curves.values() if rewards]
    if not lengths:
        return "No episodes to chart."
    if window is None:
        window = math.ceil(min(lengths) / 10)
    window = min(_validate_int("window", window, 1), *lengths)
    episodes = max(lengths)
    plot_width = max(width - 12, 20)  # The axis and its labels take 12 columns.
    ends = [window + round(i * (episodes - window) / (plot_width - 1)) for i in range(plot_width)]
    series = [
        [statistics.fmean(rewards[end - window : end]) for end in ends if end <= len(rewards)]
        for rewards in curves.values()
    ]
    names = map(_escape_control_characters, curves)
    legend = [f"{marker} {name}" for marker, name in zip(cycle(_CURVE_MARKERS), names)]
    if len(legend) > 1:
        legend.append("@ overlap")
    lines = [
        f"Return per episode, as a moving average of {window}",
        *_plot_series(series, plot_width),
        " " * 11 + "+" + "-" * plot_width,
        " " * 12 + f"{window:<7}{'episode':^{plot_width - 14}}{episodes:>7}",
        " " * 12 + "   ".join(legend),
    ]
    return "\n".join(lines)


def _validate_curve(name: str, rewards: Any) -> list[float]:
    returns = rewards.tolist() if hasattr(rewards, "tolist") else rewards
    _check_type(name, returns, Sequence, "a list of episode returns")
    if not math.isfinite(total := _convert_argument(name, returns, sum, "a list of numbers")):
        raise ValueError(f"{name} must have finite returns, got a sum of {total}")
    return list(returns)


def _plot_series(series: list[list[float]], plot_width: int) -> list[str]:
    """Return the rows of a chart with a labeled vertical axis, with one point per column."""
    low, high = min(chain(*series)), max(chain(*series))
    canvas = [[" "] * plot_width for _ in range(_CHART_HEIGHT)]
    for marker, values in zip(cycle(_CURVE_MARKERS), series):
        for column, value in enumerate(values):
            row = canvas[round((_CHART_HEIGHT - 1) * (high - value) / (high - low or 1))]
            row[column] = marker if row[column] == " " else "@"
    labels = [f"{high:.4g}", *[""] * (_CHART_HEIGHT - 2), f"{low:.4g}"]
    return [f"{label:>10} |{''.join(row)}".rstrip() for label, row in zip(labels, canvas)]


def play(env: World, Q: TableLike, delay: float = 0.3, *, seed: int | None = None) -> None:
    """Animate a greedy rollout from the start, with delay seconds per frame, and report its end.

    In a notebook, each frame replaces the cell's output. A pipe gets only the last frame.
    """
    _check_transition_model(env)
    delay = _validate_float("delay", delay, 0, 3600)
    Q = _coerce_q_or_policy(env, Q)
    simulator = _CachingSimulator(env)  # Before a reset, it is at the first start state.
    simulator.seed(seed)
    max_steps = 10_000 + 20 * len(Q)  # enough for a stochastic path through every state
    start = _get_first_start(env)
    trajectory, final_state, done = _follow_greedy_policy(simulator, Q, start, max_steps, env.goals)
    path = [*(state for state, _, _ in trajectory), final_state]
    reached_goal = final_state in env.goals
    is_animated = (done or reached_goal) and (_get_notebook_display() or sys.stdout.isatty())
    states = path if is_animated else [final_state]
    _print_frames((_render_frame(env, state) for state in states), delay)
    steps = _format_step_count(path)
    if reached_goal:
        print(f"Reached the goal in {steps}.")
    else:
        print(f"After {steps} the rollout {'ends' if done else 'is still'} at {final_state!a}.")


def _get_notebook_display() -> Any:
    """Return the IPython.display module if this process is a notebook's kernel, or else None."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return sys.modules["IPython.display"] if hasattr(shell, "kernel") else None


def _print_frames(frames: Iterator[str], delay: float) -> None:
    notebook_display = _get_notebook_display()
    previous_frame = next(frames)
    print(previous_frame, flush=True)
    for frame in frames:
        time.sleep(delay)
        if notebook_display:
            notebook_display.clear_output(wait=True)
        else:  # ANSI: move the cursor up over the previous frame, and erase it.
            print(f"\x1b[{len(previous_frame.splitlines())}A\r\x1b[J", end="")
        print(frame, flush=True)
        previous_frame = frame


def _render_frame(world: World, state: State) -> str:
    if not isinstance(world, GridWorld):
        return f"At {reprlib.repr(state)}"
    markers = dict.fromkeys(world.goals, "G") | {world.start: "S", state: "A"}
    return _render_grid(world, markers, shutil.get_terminal_size().columns)


def _filter_free_cells(env: Any, entries: Mapping[State, Any]) -> dict[State, Any]:
    """Drop entries that would hide a grid's terrain or lie off it, as another world's table may."""
    if not isinstance(env, GridWorld):
        return dict(entries)
    off_grid = _find_off_grid_states(env, entries)
    return {s: entry for s, entry in entries.items() if s not in off_grid and env._is_free_cell(s)}


def _render_grid(grid: GridWorld, markers: dict[Cell, str], width: int, cell_width: int = 1) -> str:
    """Render markers over the terrain. Too wide a grid is downsampled, and keeps S, G and A."""
    scale = math.ceil(grid.columns / width)
    if 2 * grid.columns <= width:  # Characters are tall, so two make a square.
        cell_width = max(cell_width, 2)
    symbols = {cell: _SYMBOL_BY_KIND[kind] for cell, kind in grid.terrain.items()}
    for row, column in sorted(markers, key=lambda cell: "SGA".find(markers[cell])):  # A is on top.
        symbols[row - row % scale, column - column % scale] = markers[row, column]
    align = str.center if cell_width == 3 else str.rjust
    lines = []
    columns = range(0, grid.columns, scale)
    for row in range(0, grid.rows, scale):
        cells = [align(symbols.get((row, column), "."), cell_width) for column in columns]
        lines.append("".join(cells).rstrip())
    if scale > 1:
        lines.append(f"(one mark per {scale}x{scale} cells)")
    return "\n".join(lines)


def _assign_action_symbols(grid: GridWorld, width: int) -> tuple[dict[Action, str], list[str]]:
    """Return a symbol for each action, and the lines of a legend for those that are not arrows."""
    other_actions = (action for action in grid.actions if action not in _ARROW_BY_ACTION)
    digits = dict(zip(other_actions, cycle("123456789")))
    legend = ", ".join(f"{digit} is {action!r}" for action, digit in digits.items())
    return _ARROW_BY_ACTION | digits, textwrap.wrap(legend, width)


def _format_policy_listing(policy: Policy, path: list[State], width: int) -> str:
    lines = [f"{state!r}: choose {action!r}" for state, action in policy.items()]
    if path:
        lines.append("Path: " + " -> ".join(map(repr, path)))
    return _wrap_lines(lines, width)


def _format_text_table(rows: list[list[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows))
    lines = [[label.ljust(label_width), *map(str.rjust, cells, widths)] for label, *cells in rows]
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _arrange_panels(panels: dict[str, str], width: int) -> Iterator[str]:
    """Yield blocks of titled panels, with as many side by side as fit the width."""
    lines: list[str] = []
    for title, panel in panels.items():
        panel_lines = [title, *panel.splitlines()]
        offset = max(map(len, lines)) + 3 if lines else 0
        if lines and offset + max(map(len, panel_lines)) > width:
            yield "\n".join(lines)
            lines = []
            offset = 0
        line_pairs = zip_longest(lines, panel_lines, fillvalue="")
        lines = [(left.ljust(offset) + right).rstrip() for left, right in line_pairs]
    yield "\n".join(lines)


def _wrap_lines(lines: Iterable[str], width: int) -> str:
    return "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in lines)


def _format_step_count(path: list[State]) -> str:
    return "1 step" if len(path) == 2 else f"{len(path) - 1:,} steps"


def _escape_control_characters(text: object) -> str:
    """Escape unprintable characters, so that a user's text cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


# ==== Command line: arguments =====================================================================


_LEARNERS: dict[str, Callable[..., Result]] = {"q-learning": q_learning, "sarsa": sarsa}
_LEARNER_DISPLAY_NAMES = {"q-learning": "Q-learning", "sarsa": "SARSA"}
_REWARD_FLAGS = ("step_reward", "goal_reward", "hazard_reward")
_EXIT_INTERRUPTED = 130  # 128 + SIGINT
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if sys.stdout is None:  # It was closed before the process started.
        return _EXIT_BROKEN_PIPE
    try:
        arguments = _parse_arguments(argv)
        world = _load_world(arguments)
        results = _run_experiment(world, arguments)
        _show_progress("")
        if arguments.json:
            print(json.dumps(_convert_to_json(results)))
        else:
            print(*_format_report(world, results, shutil.get_terminal_size().columns), sep="\n\n")
        if arguments.animate:
            _animate_policies(world, results, arguments.seed or 0)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except OSError as error:
        # Writing has failed. Discard the buffered output, or its flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _EXIT_BROKEN_PIPE
        print(f"gridrl: cannot write the output: {error.strerror}", file=sys.stderr)
        return 1
    except (ValueError, argparse.ArgumentError) as error:
        print(f"gridrl: {_escape_control_characters(error)}", file=sys.stderr)
        return 2
    return 0


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = _build_argument_parser().parse_args(argv)
    for applies, context, names in [
        (arguments.exact, "with --exact", ["learner", "episodes", "alpha", "epsilon", "seed"]),
        (arguments.world == "rooms", "to rooms", ["start", "goal", "slip", "hazard_reward"]),
        (arguments.world in WORLDS, "to a preset", ["legend"]),
        (arguments.world != "tutorial", "to a world other than the tutorial", ["size"]),
    ]:
        if applies and (options := _get_explicit_options(arguments, *names)):
            raise ValueError(f"--{min(options).replace('_', '-')} does not apply {context}")
    return arguments


def _build_argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gridrl",
        description="Train Q-learning and SARSA, and compare them with the optimal policy.",
        epilog="In a map, S is the start, G a goal, # a wall, H a hole, C a cliff and . floor. "
        "A map trains until optimal, as does a preset given --size or --slip. "
        "Omitted hyperparameters are chosen to suit the world.",
        exit_on_error=False,  # main then reports every error on one line.
    )
    add_argument = parser.add_argument
    world_help = f"a map file, - for standard input, or a preset: {', '.join(WORLDS)}"
    add_argument("world", nargs="?", default="tutorial", metavar="WORLD", help=world_help)
    add_argument("--learner", type=str.lower, choices=_LEARNERS, help="train only this learner")
    add_argument("--episodes", type=int, metavar="N", help="train for exactly N episodes")
    add_argument("--alpha", type=float, metavar="A", help="the learning rate, 0 to 1")
    add_argument("--gamma", type=float, metavar="G", help="the discount factor, 0 to 1")
    add_argument("--epsilon", type=float, metavar="E", help="the probability of a random action")
    add_argument("--seed", type=int, metavar="N", help="the random seed (default 0)")
    add_argument("--size", type=int, metavar="N", help="the tutorial grid's side (default 4)")
    add_argument("--slip", type=float, metavar="P", help="the probability of moving sideways")
    for name, event in ("step", "a move"), ("goal", "the goal"), ("hazard", "a hole or a cliff"):
        add_argument(f"--{name}-reward", type=float, metavar="R", help=f"the reward for {event}")
    for name in "start", "goal":
        cell_help = f"the {name}'s row and column, from 0,0 at the top left"
        add_argument(f"--{name}", type=_parse_cell_flag, metavar="R,C", help=cell_help)
    legend_help = f"other symbols, as in '%%=wall,~=floor:-5'; kinds: {', '.join(_SYMBOL_BY_KIND)}"
    add_argument("--legend", type=_parse_legend_flag, action="extend", help=legend_help)
    exact_help = (
        "skip learning and show the optimal policy; on a map with no slip, rewards or gamma set, "
        "show only a shortest path, which has no limit on states"
    )
    add_argument("--exact", action="store_true", help=exact_help)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--animate", action="store_true", help="animate each greedy rollout")
    output.add_argument("--json", action="store_true", help="print JSON instead of the report")
    add_argument("--version", action="version", version=f"gridrl {__version__}")
    return parser


def _parse_cell_flag(text: str) -> Cell:
    try:
        row, column = map(int, text.strip("()[]").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ROW,COLUMN, got {text!r}") from None
    return row, column


def _parse_legend_flag(text: str) -> list[tuple[str, str]]:
    *pieces, remainder = re.split(r"(.*?) *= *(\w+(?::[^,]*)?)(?:,|$)", text)
    if remainder or not pieces:
        raise argparse.ArgumentTypeError(f"expected SYMBOL=KIND,..., got {text!r}")
    return list(zip(pieces[1::3], pieces[2::3]))  # the two groups of each match


def _get_explicit_options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _load_world(arguments: argparse.Namespace) -> GridWorld | Rooms:
    options = _get_explicit_options(arguments, "size", "start", "goal", "slip", *_REWARD_FLAGS)
    if arguments.world in WORLDS:
        return WORLDS[arguments.world](**options)
    text = _read_map_file(arguments.world)
    return GridWorld.from_text(text, legend=dict(arguments.legend or ()), **options)


def _read_map_file(path: str) -> str:
    try:
        with open(0 if path == "-" else path, "rb") as file:
            data = file.read(_MAX_BYTES_PER_CELL * MAX_CELLS + 1)
        _check_cell_count(len(data) / _MAX_BYTES_PER_CELL)
        return data.decode()
    except OSError as error:
        hint = f"expected a map file or one of {', '.join(WORLDS)}"
        raise ValueError(f"cannot read {path!r}: {error.strerror}; {hint}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path!r} is not UTF-8 text; save the map as UTF-8") from None


# ==== Command line: experiments, and the keys of --json ===========================================


# A preset's hyperparameters are fixed, and use nothing from Q*. Omitted ones are the learner's own.
_PRESET_HYPERPARAMETERS: dict[str, _LearnerSettings] = {
    "tutorial": {},
    "obstacles": {"episodes": 5000, "alpha": 1, "epsilon": 0, "initial": 500, "max_steps": 30},
    "rooms": {"episodes": 1000, "alpha": 0.2, "epsilon": 0.5, "max_steps": 20},
    "cliff": {"episodes": 1000, "alpha": _make_inverse_time_schedule(0.5, 200), "max_steps": 200},
    "windy": {"episodes": 1000, "alpha": _make_inverse_time_schedule(0.5, 200)},
    "lake": {
        "episodes": 10_000,
        "alpha": _make_inverse_time_schedule(0.2, 1000),
        "epsilon": _make_inverse_time_schedule(0.2, 1000),
        "initial": 1,
    },
}

_PolicySummary = TypedDict(
    "_PolicySummary",
    {
        "path": list[State] | None,  # the greedy path, if it reaches a goal
        "no_route": str | None,  # otherwise, the reason
        "policy": list[tuple[State, Action]],
        "Q": list[tuple[State, Row]],
        "return": float,  # the greedy policy's expected return; null in JSON if it is infinite
        "return_exploring": float | None,  # the epsilon-greedy policy's, if epsilon is constant
        "reaches_goal": float,  # the greedy policy's probability of reaching a goal
    },
)


class _OptimalSummary(_PolicySummary):
    gamma: float


class _ExploringSummary(_PolicySummary):
    optimal: bool  # the result of is_optimal


class _LearnerSummary(_PolicySummary, total=False):
    rewards: list[float]
    settings: _LearnerSettings  # of the first attempt, but with the total episode count
    stopped: bool  # True if an optimality check stopped the training
    optimal: bool  # the result of is_optimal
    exploring: dict[str, float | None]  # return_exploring of: learned, best and exact


class _Results(TypedDict, total=False):
    """What --json prints. With --exact, the keys after `learners` may be absent.

    In a learner's settings, a decaying alpha or epsilon is {"falling_from": its initial value}.
    """

    shortest_path: list[State]
    learners: dict[str, _LearnerSummary]  # by the names that --learner takes
    exact: _OptimalSummary  # Q*
    best_return: float  # the optimal expected return
    certain: bool  # True if the world is deterministic
    lesson: bool  # True if a preset's fixed hyperparameters were used
    until_optimal: bool  # False if the episode count was fixed
    best_exploring: _ExploringSummary  # the best epsilon-greedy policy, if epsilon is constant


def _run_experiment(world: World, arguments: argparse.Namespace) -> _Results:
    """Solve the world and train each learner, as far as the arguments require."""
    if _needs_only_shortest_path(world, arguments):
        return {"shortest_path": shortest_path(world), "learners": {}}
    tabulated_world = _tabulate_world(world)
    results: _Results = {"shortest_path": shortest_path(world), "learners": {}}
    experiment = _Experiment(tabulated_world, _choose_settings(world, arguments))
    optimal_summary = experiment.summarize_q_table(experiment.optimal_Q)
    results["exact"] = {**optimal_summary, "gamma": experiment.gamma}
    results["best_return"] = optimal_summary["return"]
    results["certain"] = tabulated_world.is_deterministic
    if not arguments.exact:
        results["lesson"] = _uses_preset_hyperparameters(arguments)
        results["until_optimal"] = "episodes" not in experiment.settings
        experiment.add_learners(results, [arguments.learner] if arguments.learner else _LEARNERS)
    return results


def _needs_only_shortest_path(world: World, arguments: argparse.Namespace) -> bool:
    """Return True for --exact on a map where a shortest path is optimal: no solver is needed."""
    reward_options = _get_explicit_options(arguments, "gamma", *_REWARD_FLAGS)
    has_custom_model = arguments.slip or reward_options or getattr(world, "rewards", None)
    return arguments.exact and arguments.world not in WORLDS and not has_custom_model


def _uses_preset_hyperparameters(arguments: argparse.Namespace) -> bool:
    overrides_preset = arguments.slip is not None or (arguments.size and arguments.episodes is None)
    return arguments.world in WORLDS and not (overrides_preset or arguments.exact)


def _choose_settings(world: World, arguments: argparse.Namespace) -> _LearnerSettings:
    """Return the settings that the arguments or a preset fix. The training plan has the rest."""
    settings: dict[str, Any] = {}
    if _uses_preset_hyperparameters(arguments):
        parameters = inspect.signature(q_learning).parameters
        for name in "episodes", "alpha", "epsilon", "initial", "max_steps":
            settings[name] = parameters[name].default
        settings |= _PRESET_HYPERPARAMETERS[arguments.world]
    settings |= {"seed": 0, "gamma": _resolve_gamma(world, arguments.gamma)}
    settings |= _get_explicit_options(arguments, "episodes", "alpha", "epsilon", "seed")
    return cast(_LearnerSettings, settings)


class _Experiment:
    """A solved world, and the settings to train on it."""

    def __init__(self, world: _TabulatedWorld, settings: _LearnerSettings) -> None:
        self.world = world
        self.settings = settings
        self.gamma = settings["gamma"]
        epsilon = settings.get("epsilon", 0)
        self.constant_epsilon = 0 if callable(epsilon) else epsilon
        self.optimal_Q = value_iteration(world, self.gamma)

    def add_learners(self, results: _Results, names: Iterable[str]) -> None:
        """Train the named learners, and add their summaries to results."""
        epsilon = self.constant_epsilon
        check = _OptimalityCheck(self.world, self.gamma)
        stop_checks = dict.fromkeys(_LEARNERS, check)
        if epsilon:  # SARSA then learns the best epsilon-greedy policy, which may not be optimal.
            Q = value_iteration(self.world, self.gamma, epsilon)
            is_also_optimal = check.accepts_table(Q)
            results["best_exploring"] = {**self.summarize_q_table(Q), "optimal": is_also_optimal}
            if not is_also_optimal:
                stop_checks["sarsa"] = _OptimalityCheck(self.world, self.gamma, epsilon=epsilon)
        for name in names:
            Q, summary = self._train_learner(name, stop_checks[name])
            summary["optimal"] = check.accepts_table(Q)
            if epsilon:
                summary["exploring"] = {
                    "learned": summary["return_exploring"],
                    "best": results["best_exploring"]["return_exploring"],
                    "exact": results["exact"]["return_exploring"],
                }
            results["learners"][name] = summary

    def _train_learner(self, name: str, check: _OptimalityCheck) -> tuple[Table, _LearnerSummary]:
        """Train for the fixed number of episodes, if there is one, or else until check passes."""
        on_episode = partial(_show_progress, _LEARNER_DISPLAY_NAMES[name])
        plan = _TrainingPlan(self.world, self.optimal_Q, self.settings | {"on_episode": on_episode})
        episodes = self.settings.get("episodes", plan.first_attempt_episodes)
        settings = plan.build_attempt_settings(_Attempt(), episodes)
        if "episodes" in self.settings:
            if not (self.world.is_deterministic or "epsilon" in self.settings):
                # No later attempt will explore, so this one must.
                settings["epsilon"] = _make_linear_schedule(_LOW_EPSILON, episodes)
            Q, rewards = _LEARNERS[name](self.world.source, **settings)
            stopped = False
        else:
            Q, rewards, stopped = _Trainer(_LEARNERS[name], plan, check).run_attempts()
        del settings["on_episode"]
        settings["episodes"] = len(rewards)
        summary = cast(_LearnerSummary, self.summarize_q_table(Q))
        return Q, summary | {"rewards": rewards, "settings": settings, "stopped": stopped}

    def summarize_q_table(self, Q: Table) -> _PolicySummary:
        path = path_error = exploring_return = None
        try:
            path = greedy_path(self.world.source, Q)
        except NoRouteError as error:
            path_error = str(error)
        if self.constant_epsilon:
            exploring_process = _induce_reward_process(self.world, Q, self.constant_epsilon)
            exploring_return = _compute_expected_return(exploring_process, self.gamma)
        process = _induce_reward_process(self.world, Q)
        return {
            "path": path,
            "no_route": path_error,
            "policy": list(greedy_policy(Q).items()),
            "Q": list(Q.items()),
            "return": _compute_expected_return(process, self.gamma),
            "return_exploring": exploring_return,
            "reaches_goal": _compute_success_probability(process),
        }


def _compute_success_probability(process: _RewardProcess) -> float:
    """Return the probability of reaching a goal. Its complement, often 0, is faster to compute."""

    def reward_failure(probability: float, state: State, _: float, done: bool) -> Outcome:
        is_goal = state in process.goals
        has_failed = not is_goal and (done or state not in process.goal_distances)
        return probability, state, float(has_failed), has_failed or is_goal

    return max(0.0, 1 - _compute_expected_return(process.transform_outcomes(reward_failure), 1))


def _show_progress(name: str, Q: object = None, rewards: Sequence[float] = ()) -> None:
    """On a terminal, show every hundredth episode or, with no rewards, erase the line."""
    if len(rewards) % 100 == 0 and sys.stderr and sys.stderr.isatty():
        line = f"{name}: episode {len(rewards):,}" if rewards else ""
        print(line, end="\x1b[K\r", file=sys.stderr, flush=True)


def _convert_to_json(value: Any) -> Any:
    """Replace what JSON lacks: an infinity by None, and a schedule by its initial value."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {key: _convert_to_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_convert_to_json(item) for item in value]
    return {"falling_from": value(0)} if callable(value) else value


# ==== Command line: the report ====================================================================


def _format_report(world: GridWorld | Rooms, results: _Results, width: int) -> Iterator[str]:
    """Yield the paragraphs of the report."""
    path = results["shortest_path"]
    introduction = [_describe_world(world), f"The shortest path is {_format_step_count(path)}."]
    if "exact" not in results:
        yield _wrap_lines(introduction, width)
        yield format_policy(world, _convert_path_to_policy(world, path), width)
        return
    yield _wrap_lines([*introduction, _describe_settings(results)], width)
    learners = {_LEARNER_DISPLAY_NAMES[name]: run for name, run in results["learners"].items()}
    if learners:
        curves = {name: summary["rewards"] for name, summary in learners.items()}
        yield "Mean return in training, random actions included\n" + _format_mean_returns(curves)
        yield format_curves(curves, width=width)
    summaries: dict[str, _PolicySummary] = {"Exact": results["exact"], **learners}
    tables = {name: dict(sorted(summary["Q"])) for name, summary in summaries.items()}
    yield _format_policy_panels(world, tables, width)
    yield _format_value_panels(world, tables, width)
    yield _format_results_table(results, summaries)
    if learners:
        yield _wrap_lines(_format_verdicts(results), width)


def _describe_world(world: GridWorld | Rooms) -> str:
    clauses = [f"{world.step_reward:g} a step", f"{world.goal_reward:+g} at the goal"]
    if not world.terminal:
        clauses.append("which does not end the episode")
    if isinstance(world, Rooms):
        return f"{len(world.actions)} rooms: {', '.join(clauses)}."
    if {"hole", "cliff"}.intersection(world.terrain.values()):
        clauses.append(f"{world.hazard_reward:g} for a hazard")
    if world.random_start:
        clauses.append("from random starts")
    if world.wind:
        clauses.append(f"upward wind {' '.join(map(str, world.wind))}")
    if world.slip:
        clauses.append(f"{100 * world.slip:.3g}% of moves slip")
    if world.rewards:
        clauses.append("and some cells have rewards of their own")
    return f"A grid of {world.rows}x{world.columns}: {', '.join(clauses)}."


def _describe_settings(results: _Results) -> str:
    def describe_rate(name: str, rate: Rate) -> str:
        return f"{name} decaying from {rate(0):g}" if callable(rate) else f"{name} {rate:g}"

    gamma = describe_rate("gamma", results["exact"]["gamma"])
    if not results["learners"]:
        return f"Settings: {gamma}."
    settings = next(iter(results["learners"].values()))["settings"]
    alpha = describe_rate("alpha", settings["alpha"])
    epsilon = describe_rate("epsilon", settings["epsilon"])
    text = f"Settings: {alpha}, {gamma}, {epsilon}, initial Q-value {settings['initial']:.4g}"
    if results["lesson"]:
        text += f"; an episode is truncated at {settings['max_steps']:,} steps."
    else:
        text += ", taken from the optimal values (their maximum, or 0)."
    if results["until_optimal"]:
        text += " The solver stops each learner once it is optimal. If this first attempt fails,"
        text += " more follow, each with its own alpha, epsilon and initial Q-value unless given."
    return text


def _format_mean_returns(curves: dict[str, list[float]]) -> str:
    """Tabulate the mean episode return in each fifth of each run."""
    header = ["Fifth of the run", "1st", "2nd", "3rd", "4th", "5th"]
    rows = []
    for name, rewards in curves.items():
        spans = list(pairwise(len(rewards) * i // 5 for i in range(6)))
        fifths = (rewards[low:high] for low, high in spans)
        rows.append([name, *(f"{statistics.fmean(part):.2f}" if part else "" for part in fifths)])
    if len(set(map(len, curves.values()))) == 1:  # Runs of equal length have the same spans.
        header = ["Episodes", *(f"{low + 1}-{high}" if low < high else "" for low, high in spans)]
    return _format_text_table([header, *rows])


def _format_policy_panels(world: World, tables: dict[str, Table], width: int) -> str:
    panels = {f"{name} policy": format_policy(world, Q, width) for name, Q in tables.items()}
    text = "\n\n".join(_arrange_panels(panels, width))
    if isinstance(world, GridWorld):
        text += "\nLegend: S start, G goal, # wall, H hole, C cliff, [ ] path, . no action shown"
    return text


def _format_value_panels(world: World, tables: dict[str, Table], width: int) -> str:
    """Render all the values if they fit side by side, or else only the optimal ones."""
    panels = {f"{name} values": format_values(world, Q, width) for name, Q in tables.items()}
    first_block, *overflow = _arrange_panels(panels, width)
    return "Exact values\n" + panels["Exact values"] if overflow else first_block


def _format_results_table(results: _Results, summaries: dict[str, _PolicySummary]) -> str:
    shows_exploring = _has_distinct_exploring_policy(results)
    header = ["", "episodes", "discounted return", "return gap", "reaches goal"]
    if shows_exploring:
        header.append("exploring")
        summaries = summaries | {"Best exploring": results["best_exploring"]}
    optimal_return = results["best_return"]
    rows = [header]
    for name, summary in summaries.items():
        gap = max(0.0, optimal_return - summary["return"])
        rewards = summary.get("rewards")
        goal_probability = summary["reaches_goal"]
        if goal_probability < 1 - _VALUE_TOLERANCE:  # Do not round it up to 100.0%.
            goal_probability = min(goal_probability, 0.999)
        row = [
            name,
            f"{len(rewards):,}" if isinstance(rewards, list) else "",
            f"{summary['return']:.6g}",
            f"{gap / abs(optimal_return):.2%}" if optimal_return else f"{gap:.3g}",
            f"{goal_probability:.1%}",
        ]
        if shows_exploring:
            row.append(f"{summary['return_exploring']:.4g}")
        rows.append(row)
    footnote = "\nExploring is the return while epsilon-greedy; Best exploring maximizes it."
    return _format_text_table(rows) + (footnote if shows_exploring else "")


def _has_distinct_exploring_policy(results: _Results) -> bool:
    """Return True if the best epsilon-greedy policy is not optimal once exploration stops."""
    return "best_exploring" in results and not results["best_exploring"]["optimal"]


def _format_verdicts(results: _Results) -> Iterator[str]:
    learners = results["learners"]
    for name, summary in learners.items():
        yield f"{_LEARNER_DISPLAY_NAMES[name]:<10}   Verdict: {_format_verdict(results, summary)}."
    if _has_distinct_exploring_policy(results) and len(learners) == 2:
        off_policy, on_policy = learners["q-learning"], learners["sarsa"]
        gain = (on_policy["return_exploring"] or 0) - (off_policy["return_exploring"] or 0)
        if gain > 0 and on_policy["return"] < off_policy["return"] and not on_policy["optimal"]:
            yield "SARSA earns more while exploring, and Q-learning more once exploring stops."


def _format_verdict(results: _Results, summary: _LearnerSummary) -> str:
    path = summary["path"]
    if not summary["optimal"]:
        verdict = "not optimal"
        if path and results["certain"]:
            verdict = f"{_format_step_count(path)}, {verdict}"
        if summary["stopped"]:
            return f"{verdict}: it stopped near the best exploring policy"
        if results["exact"]["path"] and not path:  # With slip, even Q* may have no path.
            return f"{verdict}: {summary['no_route']}"
        return verdict
    if not results["certain"]:
        optimal_return, tolerance = results["best_return"], _DEFAULT_TOLERANCE
        if optimal_return - summary["return"] <= _compute_max_gap(tolerance, optimal_return):
            return f"within {tolerance:.0%} of the best"
        return f"optimal, to {_CANCELLATION_FACTOR * tolerance:.1%} of the expected absolute return"
    if not path:
        return "the best return, without the goal"
    is_shortest = len(path) == len(results["shortest_path"])
    return f"{_format_step_count(path)}, the {'shortest' if is_shortest else 'highest return'}"


def _animate_policies(world: World, results: _Results, seed: int) -> None:
    """Play each learner's policy or, with --exact, the optimal one."""
    path = results["shortest_path"]
    for summary in results["learners"].values() or [results.get("exact")]:
        policy = dict(summary["Q"]) if summary else _convert_path_to_policy(world, path)
        print()
        play(world, policy, delay=min(0.3, 10 / len(path)), seed=seed)  # about 10 seconds at most


if __name__ == "__main__":
    sys.exit(main())
