"""Takes the arguments of a call: their arrays, their shapes and their lengths."""
