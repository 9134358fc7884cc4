"""What flows cost: Redis, and flowsim itself."""
