"""Everything that happens while the run goes: measuring, logging and diagnosis."""
