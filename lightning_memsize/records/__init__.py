"""The data that passes between the stages."""
