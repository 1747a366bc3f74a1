"""The values that the steps of a call pass on: the request, its permit and its result."""
