"""Train on a recoded copy of the features where a GPU would fail on the user's own."""
