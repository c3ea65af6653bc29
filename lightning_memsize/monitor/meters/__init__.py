"""Reading each device's peaks."""
