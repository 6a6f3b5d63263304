"""How complex `g` may be: the features and priors of the default one, and folds for any other."""
