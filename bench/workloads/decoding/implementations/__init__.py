"""The decoders. Each is set up from the model, then called with prompts, mask and request."""
