"""The parser and serializer of Anthropic's Messages API."""
