"""A vLLM plug-in that compacts running requests on the workers' devices, and returns their blocks to vLLM's pool."""
