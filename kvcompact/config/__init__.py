"""Engine options, and the configuration that is resolved from them. Imports no torch."""
