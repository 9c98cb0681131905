"""`vitprune analyze`: BoundaryDPT's studies."""
