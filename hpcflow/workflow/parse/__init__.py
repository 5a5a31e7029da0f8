"""From a workflow file to a checked structure of params, axes, steps and outputs."""
