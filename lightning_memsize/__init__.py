"""Know whether a Lightning run fits in memory before it starts, and watch its peaks while it runs."""
