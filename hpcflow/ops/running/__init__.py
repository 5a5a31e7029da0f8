"""What the ops of this package do on a worker: users' functions and programs, and arrays from files and seeds."""
