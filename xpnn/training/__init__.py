"""Recording a network's steps, and running them over data."""
