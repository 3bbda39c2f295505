"""The benchmark's problems. Every random one is seeded.

A make_* function returns a world, and a generate_* function returns the data for one. The `gridrl`
parameter is the module to build with: the working tree's or the last release's.
"""

import random
from collections import defaultdict
from itertools import product
from math import comb, inf, isqrt

# ==== Small stochastic MDPs =======================================================================


def tabulate_mdp(gridrl, start, get_actions, get_outcomes, **options):
    """Return the MDP of the states reachable from start. get_actions(state) lists legal actions."""
    table = {}
    queue = list(start) if isinstance(start, dict) else [start]
    for state in queue:
        if state in table:
            continue
        table[state] = {action: list(get_outcomes(state, action)) for action in get_actions(state)}
        for outcomes in table[state].values():
            queue += [next_state for _, next_state, _, done in outcomes if not done]
    return gridrl.MDP(table, start, **options)


def make_pig_solitaire(gridrl, target_score=30):
    """The dice game Pig: reach target_score in the fewest turns. A 1 loses the turn total."""

    def get_outcomes(state, action):
        score, turn_total = state
        if action == "hold":
            return [(1, (score + turn_total, 0), -1, False)]
        outcomes = [(1 / 6, (score, 0), -1, False)]
        for face in range(2, 7):
            done = score + turn_total + face >= target_score
            outcomes.append((1 / 6, (score, turn_total + face), 0, done))
        return outcomes

    return tabulate_mdp(gridrl, (0, 0), lambda state: ["hold", "roll"], get_outcomes, gamma=1)


def make_house_selling(gridrl, day_count=12):
    """Optimal stopping: accept the current offer, or wait for the next at a cost of 0.2."""
    offers = range(1, 11)

    def get_outcomes(state, action):
        day, offer = state
        if action == "sell" or day == day_count:
            return [(1, "sold", offer, True)]
        return [(0.1, (day + 1, next_offer), -0.2, False) for next_offer in offers]

    start = {(1, offer): 0.1 for offer in offers}
    return tabulate_mdp(gridrl, start, lambda state: ["sell", "wait"], get_outcomes, gamma=1)


def make_machine_replacement(gridrl, max_wear=15):
    """Run a machine whose reward decreases with wear, or replace it. The horizon is infinite."""

    def get_outcomes(wear, action):
        if action == "replace":
            return [(1, 0, -25, False)]
        return [
            (probability, min(wear + increment, max_wear), 10 - wear, False)
            for probability, increment in [(0.6, 0), (0.3, 1), (0.1, 3)]
        ]

    return tabulate_mdp(gridrl, 0, lambda wear: ["replace", "run"], get_outcomes, gamma=0.95)


def make_access_control_queue(gridrl, server_count=10):
    """Accept or reject customers of four priorities (Sutton & Barto, Example 10.2, discounted)."""
    priorities = (1, 2, 4, 8)

    def get_actions(state):
        busy_count, _ = state
        return [0, 1] if busy_count < server_count else [0]

    def get_outcomes(state, accepted_count):
        busy_count, priority = state
        busy_count += accepted_count
        for freed_count, next_priority in product(range(busy_count + 1), priorities):
            next_busy_count = busy_count - freed_count
            binomial = comb(busy_count, freed_count) * 0.06**freed_count * 0.94**next_busy_count
            probability = binomial / len(priorities)
            yield probability, (next_busy_count, next_priority), priority * accepted_count, False

    return tabulate_mdp(gridrl, (0, 1), get_actions, get_outcomes, gamma=0.95)


def make_river_swim(gridrl, state_count=6):
    """RiverSwim: a chain with a reward of 0.005 downstream, and of 1 against the current."""
    last_state = state_count - 1

    def get_outcomes(state, action):
        downstream = max(state - 1, 0)
        upstream = min(state + 1, last_state)
        if action == "drift":
            return [(1, downstream, 0.005 if state == 0 else 0.0, False)]
        reward = 1.0 if state == last_state else 0.0
        return [
            (0.35, upstream, reward, False),
            (0.6, state, reward, False),
            (0.05, downstream, 0, False),
        ]

    return tabulate_mdp(gridrl, 0, lambda state: ["drift", "swim"], get_outcomes, gamma=0.95)


def make_bernoulli_bandit(gridrl, arm_count=10):
    """A multi-armed bandit whose success probabilities are 0.03 apart."""
    probabilities = [0.3 + 0.03 * arm for arm in range(arm_count)]
    row = [
        [(probability, 0, 1, True), (1 - probability, 0, 0, True)] for probability in probabilities
    ]
    return gridrl.MDP([row], 0)


def make_contextual_bandit(gridrl, context_count=20):
    """Predict the toss of one of many slightly biased coins. Rewards of 1 and -1 nearly cancel."""

    def get_outcomes(bias):
        return [(0.5 + bias, 0, 1, True), (0.5 - bias, 0, -1, True)]

    biases = [(-1) ** context * 0.02 for context in range(context_count)]
    table = [[get_outcomes(bias), get_outcomes(-bias)] for bias in biases]
    return gridrl.MDP(table, dict.fromkeys(range(context_count), 1 / context_count))


def make_random_mdp(gridrl, state_count=60, seed=0):
    """An MDP with four actions, each with three random successors and Gaussian rewards."""
    rng = random.Random(seed)

    def get_outcomes(state, action):
        return [
            (probability, rng.randrange(state_count), rng.gauss(0, 1), False)
            for probability in (0.5, 0.3, 0.2)
        ]

    return tabulate_mdp(gridrl, 0, lambda state: range(4), get_outcomes, gamma=0.9)


def make_stochastic_windy_grid(gridrl):
    """The windy gridworld with wind that varies by one cell (Sutton & Barto, Exercise 6.10)."""
    make_windy_grid = gridrl.WORLDS["windy"]
    mean_grid = make_windy_grid()
    grids = [
        make_windy_grid(wind=[speed + noise if speed else 0 for speed in mean_grid.wind])
        for noise in (-1, 0, 1)
    ]

    def get_outcomes(cell, action):
        for grid in grids:
            [(_, next_cell, reward, done)] = grid.outcomes(cell, action)
            yield 1 / 3, next_cell, reward, done

    return tabulate_mdp(
        gridrl, (3, 0), lambda cell: mean_grid.actions, get_outcomes, gamma=1, goals=[(3, 7)]
    )


# ==== Grids =======================================================================================


def has_path_to_goal(gridrl, world):
    try:
        gridrl.shortest_path(world)
    except gridrl.NoRouteError:
        return False
    return True


def list_candidate_cells(row_count, column_count):
    """Return every cell but the default start and goal."""
    return list(product(range(row_count), range(column_count)))[1:-1]


def generate_walls(gridrl, row_count, column_count=None, seed=0):
    """Make each cell a wall with probability 0.2, and resample until the goal is reachable."""
    shape = (row_count, column_count or row_count)
    rng = random.Random(row_count + 1000 * seed)
    while True:
        walls = [cell for cell in list_candidate_cells(*shape) if rng.random() < 0.2]
        if has_path_to_goal(gridrl, gridrl.GridWorld(shape, walls=walls)):
            return walls


def generate_connected_walls(gridrl, size):
    """Return generate_walls' cells, and the free cells that they disconnect from the goal."""
    walls = generate_walls(gridrl, size)
    Q = gridrl.value_iteration(gridrl.GridWorld(size, walls=walls), gamma=1)
    # At gamma 1, the value of a cell that cannot reach the goal is -inf.
    return walls + [cell for cell, row in Q.items() if row["up"] == -inf]


def format_map(world):
    """Return a new GridWorld as map text. Its agent marker, A, covers the start."""
    return str(world).replace("A", "S")


def generate_map_text(gridrl, row_count, column_count):
    walls = generate_walls(gridrl, row_count, column_count)
    return format_map(gridrl.GridWorld((row_count, column_count), walls=walls))


def make_walled_grid(gridrl, size, slip):
    return gridrl.GridWorld(size, walls=generate_walls(gridrl, size), slip=slip)


def make_hazard_grid(gridrl, size=12, slip=0.2, seed=0, **options):
    """A slippery grid with 12% walls, 4% holes and 4% cliffs, and a reachable goal."""
    rng = random.Random(seed)
    while True:
        cells_by_kind = defaultdict(list)
        for cell in list_candidate_cells(size, size):
            [kind] = rng.choices(["floor", "walls", "holes", "cliffs"], [80, 12, 4, 4])
            if kind != "floor":
                cells_by_kind[kind].append(cell)
        world = gridrl.GridWorld(size, slip=slip, **cells_by_kind, **options)
        if has_path_to_goal(gridrl, world):
            return world


def make_random_frozen_lake(gridrl, size=6, seed=0):
    """A hazard grid with FrozenLake's slip of 2/3, and its reward at the goal only."""
    rewards = {"step_reward": 0, "goal_reward": 1, "hazard_reward": 0}
    return make_hazard_grid(gridrl, size, slip=2 / 3, seed=seed, **rewards)


def make_double_cliff_walking(gridrl):
    """Cliff Walking with a cliff on each side, and slip 0.5."""
    rows = [".CCCCCCC.", ".........", "S.......G", ".........", ".CCCCCCC."]
    return gridrl.GridWorld.from_text("\n".join(rows), slip=0.5, gamma=1)


def make_continuing_grid(gridrl):
    """A hazard grid with random starts, and a non-terminal goal that rewards every visit."""
    return make_hazard_grid(gridrl, 14, step_reward=0, terminal=False, random_start=True, gamma=0.8)


def make_maze(gridrl, size=41, slip=0.2, seed=0):
    """A slippery maze with one path to the goal, by randomized depth-first search. size is odd."""
    rng = random.Random(seed)
    walls = set(product(range(size), repeat=2))
    stack = [(0, 0)]
    while stack:
        row, column = stack[-1]
        walls.discard((row, column))
        neighbors = [(row - 2, column), (row + 2, column), (row, column - 2), (row, column + 2)]
        unvisited = [cell for cell in neighbors if cell in walls]
        if unvisited:
            next_row, next_column = rng.choice(unvisited)
            walls.remove(((row + next_row) // 2, (column + next_column) // 2))
            stack.append((next_row, next_column))
        else:
            stack.pop()
    return gridrl.GridWorld(size, walls=walls, slip=slip)


STOCHASTIC_PROBLEMS = (
    make_pig_solitaire,
    make_house_selling,
    make_machine_replacement,
    make_access_control_queue,
    make_river_swim,
    make_bernoulli_bandit,
    make_contextual_bandit,
    make_random_mdp,
    make_stochastic_windy_grid,
    make_hazard_grid,
    make_random_frozen_lake,
    make_double_cliff_walking,
    make_continuing_grid,
)


# ==== Rooms, and a World subclass =================================================================


def generate_doors(last_room, rng):
    """Connect each room below last_room to the next room, and to a random one."""
    chain_doors = [(room, room + 1) for room in range(last_room)]
    random_doors = [(room, rng.randrange(last_room)) for room in range(last_room)]
    return chain_doors + random_doors


def define_ring_world(gridrl):
    """Return a subclass of gridrl.World: a stochastic, non-terminating ring of states."""

    class RingWorld(gridrl.World):
        start = 0
        actions = (1, 7)

        def __init__(self, state_count):
            self.state_count = state_count

        def outcomes(self, state, action):
            return [
                (0.5, (state + offset) % self.state_count, state % 3, False)
                for offset in (action, -1)
            ]

    return RingWorld


# ==== Transition tables for the solver: table[state][action] = outcomes, with start state 0 =======


def generate_table(state_count, action_count, get_outcomes):
    return {
        state: {action: get_outcomes(state, action) for action in range(action_count)}
        for state in range(state_count)
    }


def sample_outcomes(rng, successors, total_probability=1):
    """Return an outcome per successor, with a random probability and a reward from 0 to 1."""
    weights = [rng.random() for _ in successors]
    scale = total_probability / sum(weights)
    return [
        (scale * weight, successor, rng.random(), False)
        for weight, successor in zip(weights, successors)
    ]


def generate_garnet_table(state_count, action_count=4, termination_probability=0):
    """A random MDP of the Garnet kind: each action has five distinct random successors."""
    rng = random.Random(0)

    def get_outcomes(state, action):
        successors = rng.sample(range(state_count), 5)
        outcomes = sample_outcomes(rng, successors, 1 - termination_probability)
        if termination_probability:
            outcomes.append((termination_probability, state, 0.0, True))
        return outcomes

    return generate_table(state_count, action_count, get_outcomes)


def generate_chain_table(state_count):
    """A random walk that an action biases left or right. It terminates past the last state."""

    def get_outcomes(state, action):
        right_probability = 0.7 if action else 0.3
        is_last = state == state_count - 1
        return [
            (right_probability, state if is_last else state + 1, 10 if is_last else -1, is_last),
            (1 - right_probability, max(state - 1, 0), -1, False),
        ]

    return generate_table(state_count, 2, get_outcomes)


def generate_tree_table(state_count):
    """A binary tree with random transitions from a node to its children. Leaves terminate."""
    rng = random.Random(0)

    def get_outcomes(state, action):
        children = [child for child in (2 * state + 1, 2 * state + 2) if child < state_count]
        return sample_outcomes(rng, children) if children else [(1, state, rng.random(), True)]

    return generate_table(state_count, 2, get_outcomes)


def generate_block_table(state_count, exit_probability=1e-4):
    """Nearly disconnected random blocks. A step enters the next block with exit_probability."""
    rng = random.Random(0)
    block_size = isqrt(state_count)

    def get_outcomes(state, action):
        first_state = state - state % block_size
        block = range(first_state, min(first_state + block_size, state_count))
        outcomes = sample_outcomes(rng, rng.choices(block, k=3), 1 - exit_probability)
        return [*outcomes, (exit_probability, block.stop % state_count, 0.0, False)]

    return generate_table(state_count, 4, get_outcomes)


def generate_cycle_table(state_count):
    """A cycle of pairs of states. Every step enters the next pair, so each policy is periodic."""
    rng = random.Random(0)
    period = state_count // 2

    def get_outcomes(state, action):
        next_pair = (state // 2 + 1) % period
        return sample_outcomes(rng, [2 * next_pair, 2 * next_pair + 1])

    return generate_table(2 * period, 2, get_outcomes)
