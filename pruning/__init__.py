"""Everything that touches weights: cutting, fusing, repairing, scoring and distilling."""
