"""The parser and serializer of OpenAI's Chat Completions and Completions APIs."""
