"""Two learners written on gridrl.Run, as a user would write them."""

import gridrl


def double_q_learning(env, **settings):
    """Double Q-learning (Sutton & Barto, 6.7): each table evaluates the other's greedy action."""
    run = gridrl.Run(env, **settings)
    row_pairs = {}

    def get_row_pair(state):
        if state not in row_pairs:
            row_pairs[state] = (run.row(state).copy(), run.row(state).copy())
        return row_pairs[state]

    for alpha, epsilon in run.episodes():
        state = run.env.reset()
        rewards = []
        for _ in range(run.max_steps):
            action = run.choose(run.row(state), epsilon)
            table_index = int(run.random.random() < 0.5)
            next_state, reward, done = run.env.step(action)
            rewards.append(reward)
            target = reward
            if not done:
                next_rows = get_row_pair(next_state)
                best_action = run.choose(next_rows[table_index], 0)
                target += run.gamma * next_rows[1 - table_index][best_action]
            row = get_row_pair(state)[table_index]
            update = alpha * (target - row[action])
            row[action] += update
            run.Q[state][action] += update / 2  # run.Q is the mean of the two tables.
            if done:
                break
            state = next_state
        run.rewards.append(sum(rewards))
    return run.Q, run.rewards


def monte_carlo_control(env, **settings):
    """Every-visit, constant-alpha Monte Carlo control with an epsilon-greedy policy."""
    run = gridrl.Run(env, **settings)
    for alpha, epsilon in run.episodes():
        state = run.env.reset()
        trajectory = []
        for _ in range(run.max_steps):
            action = run.choose(run.row(state), epsilon)
            next_state, reward, done = run.env.step(action)
            trajectory.append((state, action, reward))
            if done:
                break
            state = next_state
        run.rewards.append(sum(reward for _, _, reward in trajectory))
        discounted_return = 0.0
        for state, action, reward in reversed(trajectory):
            discounted_return = reward + run.gamma * discounted_return
            run.Q[state][action] += alpha * (discounted_return - run.Q[state][action])
    return run.Q, run.rewards
