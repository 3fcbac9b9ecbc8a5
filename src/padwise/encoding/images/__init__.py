"""Images in a chat: open them, and put what the model's processor makes of them in place of their placeholders."""
