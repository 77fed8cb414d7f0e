"""What is kept so that nothing is built twice. Nothing here needs a GPU."""
