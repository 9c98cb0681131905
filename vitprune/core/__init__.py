"""The values that the layers exchange, and the errors that they raise."""
