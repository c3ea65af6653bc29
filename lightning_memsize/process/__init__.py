"""Other people's objects: the one way to look inside them, the one way to patch them, and the list of effects."""
