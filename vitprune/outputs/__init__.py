"""What a run leaves and shows: its folder, TensorBoard and the terminal."""
