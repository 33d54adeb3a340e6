"""What makes a module a Pyro program: named parameters, site queries and the forward cache."""
