"""Where bodies are read and answers are written, so that a large one holds up no small one."""
