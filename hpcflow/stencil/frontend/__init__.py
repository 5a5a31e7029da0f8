"""From a user's statements to a checked scheme: which stages a time step has, and what each one reads."""
