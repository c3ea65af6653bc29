"""Running the user's code in a child process that the operating system keeps from changing anything."""
