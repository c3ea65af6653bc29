"""Rules that hold on more than one kind of device."""
