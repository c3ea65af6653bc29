"""Questions that take several estimates: which batch size fits, and what would save memory."""
