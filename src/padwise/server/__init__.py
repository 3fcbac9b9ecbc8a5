"""The engines behind OpenAI's API: HTTP in, runtime out."""
