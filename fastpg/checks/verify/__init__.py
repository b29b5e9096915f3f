"""`verify`: a gradient, held against finite differences and Monte Carlo."""
