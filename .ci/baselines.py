"""The benchmark's baselines: typical hand-written learners, and bettermdptools' solver.

Do not optimize them: they represent the code that a user would otherwise run.
"""

import random
from itertools import product

OFFSETS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
ACTIONS = list(OFFSETS)
PERPENDICULAR_ACTIONS = [(2, 3), (2, 3), (0, 1), (0, 1)]  # by index in ACTIONS


class Grid:
    """A deterministic square grid with GridWorld's default start, goal and rewards."""

    def __init__(self, size, walls):
        self.size = size
        self.walls = set(walls)
        self.goal = (size - 1, size - 1)

    def reset(self):
        self.position = (0, 0)
        return self.position

    def step(self, action):
        dy, dx = OFFSETS[action]
        y, x = self.position[0] + dy, self.position[1] + dx
        if 0 <= y < self.size and 0 <= x < self.size and not (self.walls and (y, x) in self.walls):
            self.position = (y, x)
        done = self.position == self.goal
        return self.position, 10 if done else -1, done


def q_learning(env, episodes, alpha=0.1, gamma=0.99, epsilon=0.1, should_stop=None):
    """Return the episode returns. should_stop(Q) is called after each episode."""
    Q = {cell: dict.fromkeys(ACTIONS, 0.0) for cell in product(range(env.size), repeat=2)}
    episode_returns = []
    for _ in range(episodes):
        state = env.reset()
        episode_return = 0
        done = False
        while not done:
            action = (
                random.choice(ACTIONS)
                if random.random() < epsilon
                else max(Q[state], key=Q[state].get)
            )
            next_state, reward, done = env.step(action)
            best_action = max(Q[next_state], key=Q[next_state].get)
            Q[state][action] += alpha * (
                reward + gamma * Q[next_state][best_action] - Q[state][action]
            )
            state = next_state
            episode_return += reward
        episode_returns.append(episode_return)
        if should_stop and should_stop(Q):
            break
    return episode_returns


def sarsa(env, episodes, alpha=0.1, gamma=0.99, epsilon=0.1):
    """Return the episode returns."""
    Q = {cell: dict.fromkeys(ACTIONS, 0.0) for cell in product(range(env.size), repeat=2)}
    episode_returns = []
    for _ in range(episodes):
        state = env.reset()
        episode_return = 0
        done = False
        action = (
            random.choice(ACTIONS) if random.random() < epsilon else max(Q[state], key=Q[state].get)
        )
        while not done:
            next_state, reward, done = env.step(action)
            next_action = (
                random.choice(ACTIONS)
                if random.random() < epsilon
                else max(Q[next_state], key=Q[next_state].get)
            )
            Q[state][action] += alpha * (
                reward + gamma * Q[next_state][next_action] - Q[state][action]
            )
            state, action = next_state, next_action
            episode_return += reward
        episode_returns.append(episode_return)
    return episode_returns


def tabulate_grid(size, walls, slip):
    """Return Grid's transition table in Gymnasium's format, and each cell's state index."""
    grid = Grid(size, walls)
    cells = [cell for cell in product(range(size), repeat=2) if cell not in grid.walls]
    state_indices = {cell: index for index, cell in enumerate(cells)}
    table = {}
    for cell in cells:
        steps = []
        for action in ACTIONS:
            grid.position = cell
            next_cell, reward, done = (cell, 0, True) if cell == grid.goal else grid.step(action)
            steps.append((state_indices[next_cell], reward, done))
        row = {action: [(1 - slip, *step)] for action, step in enumerate(steps)}
        if slip:
            for action, slip_actions in enumerate(PERPENDICULAR_ACTIONS):
                row[action] += [(slip / 2, *steps[slip_action]) for slip_action in slip_actions]
        table[state_indices[cell]] = row
    return table, state_indices


def solve_table(table):
    """Return V at gamma 0.99, by bettermdptools' vectorized value iteration in float64.

    It stops when no value changes by 1e-6 in a sweep, or after 3,000 sweeps with a warning.
    """
    import numpy
    from bettermdptools.algorithms.planner import Planner

    solve = Planner(table).value_iteration_vectorized
    V, _, _ = solve(0.99, n_iters=3000, theta=1e-6, dtype=numpy.float64)
    return V


def solve_grid(size, walls, slip):
    """Tabulate and solve a grid. Return V, and each cell's index in V."""
    table, state_indices = tabulate_grid(size, walls, slip)
    return solve_table(table), state_indices
