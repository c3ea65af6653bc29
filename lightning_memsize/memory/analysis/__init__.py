"""From a trace to the figures of an estimate."""
