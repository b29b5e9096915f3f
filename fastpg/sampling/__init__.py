"""Monte Carlo: trajectories, estimators and their estimates."""
