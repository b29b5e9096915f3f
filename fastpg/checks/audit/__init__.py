"""`audit`: the mean of a user's estimator, held against what it is meant to be."""
