"""Exact means, variances and optimal baselines. Nothing here samples."""
