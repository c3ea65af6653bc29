"""Rehearsing one rank of a distributed run."""
