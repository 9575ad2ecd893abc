"""Times and meters each framework's devices. Each package here is a `BackendPackage`."""
