"""The parser and serializer of OpenAI's Responses API."""
