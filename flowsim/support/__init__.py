"""Small helpers that any layer may use. They import nothing else from flowsim."""
