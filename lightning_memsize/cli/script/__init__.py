"""Running a whole script without training it, and rehearsing a training loop of its own."""
