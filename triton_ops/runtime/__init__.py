"""What every op needs to get from a plan to a launch. It knows no op."""
