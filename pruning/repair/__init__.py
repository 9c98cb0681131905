"""Closed-form repair of a pruned model, by ridge regression toward the dense model's activations."""
