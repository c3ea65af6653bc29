"""From what users pass, and what the machine has, to records."""
