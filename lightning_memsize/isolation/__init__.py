"""Running the user's code without changing their objects or the process."""
