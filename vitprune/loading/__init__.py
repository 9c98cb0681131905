"""The workload of a run, from its flags and from the objects that a caller gives."""
