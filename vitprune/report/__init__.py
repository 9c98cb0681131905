"""What a run tells its user: the terminal, the HTML report, the model card and TensorBoard."""
